"""From a config to the engine's `Network` and `Run`, wherever the data comes from."""

from jaxcl.config.schema import Compute, Config, Model, method_named
from jaxcl.core.augmentation import Augmentation
from jaxcl.core.quantization import Quantization
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.methods.parts.nearest_mean import NearestMean
from jaxcl.models.backbones import BACKBONES, Backbone
from jaxcl.models.network import ARCHITECTURES, NEED_IMAGES, Network

Scale = tuple[tuple[float, ...], tuple[float, ...]]  # The mean and the deviation of the inputs.


def network(
    model: Model,
    compute: Compute,
    shape: tuple[int, ...],
    classes: int,
    scale: Scale,
    backbone: Backbone | None = None,
) -> Network:
    """The layers that are trained. `backbone` is as its pretrained weights have it."""
    architecture = backbone or model.network or ARCHITECTURES[model.name]
    if model.latent_layer is not None:
        architecture = (backbone or BACKBONES[model.name]).above(model.latent_layer)
    precision = compute.matmul_precision
    return Network(architecture, shape, classes, model.width, *scale, compute.dtype, precision)


def run(config: Config, method: str, seed: int, network: Network, rows: int | None = None) -> Run:
    """`rows` is how many the stream has to offer, if that is known."""
    recipe, capacity = method_named(config.recipes, method), config.memory.size
    # Room beyond the size of the data only holds padding, but a method's own rule may count it.
    if rows is not None and not recipe.uses("admit"):
        stream, again = config.stream, recipe.stores_each_step and not config.stream.online
        offers = max(stream.epochs, stream.first_task_epochs or 0) if again else 1
        capacity = min(capacity, rows * offers)
    if recipe.nearest_mean:
        recipe = recipe.replace(parts=(*recipe.parts, NearestMean()))
    augmentation = config.augmentation
    if recipe.augment and augmentation == Augmentation() and can_shift(config, network.shape):
        augmentation = Augmentation.suiting(network.shape)
    replay_rows = min(config.memory.batch_size or config.stream.batch_size, capacity)
    packed = config.memory.dtype != "float32"
    return Run(
        seed=seed,
        method=recipe,
        optimizer=config.optimizer,
        network=network,
        memory_size=capacity if recipe.replay else 0,
        replay_rows=replay_rows if recipe.replay else 0,
        class_balanced=config.memory.policy == "class_balanced",
        online=config.stream.online,
        mask_unseen=config.model.mask_unseen,
        evaluate_ema=config.evaluation.ema,
        log_gradients=config.evaluation.gradients,
        augmentation=augmentation,
        quantization=Quantization(config.memory.dtype, network.mean, network.std)
        if packed
        else Quantization(),
    )


def can_shift(config: Config, shape: tuple[int, ...]) -> bool:
    """Whether the network's inputs are pictures, which a shift leaves what they are."""
    scrambled = config.stream.scenario == "permuted" or config.model.latent_layer is not None
    return len(shape) == 3 and not scrambled


def check_inputs(config: Config, shape: tuple[int, ...], dtype: str) -> None:
    """Of what the trained layers are given."""
    has_images = len(shape) == 3
    if not has_images and config.augmentation != Augmentation():
        raise InputError(f"augmentation needs images, and the data has {shape[0]} features a row.")
    if not has_images and ARCHITECTURES[config.model.name] in NEED_IMAGES:
        raise InputError(
            f"model.name={config.model.name} needs images, and the data has {shape[0]} features a "
            "row. Set model.name=mlp."
        )
    if has_images and config.augmentation.crop_padding >= min(shape[:2]):
        raise InputError(
            f"augmentation.crop_padding is {config.augmentation.crop_padding}, which could shift "
            f"an image of {shape[0]} × {shape[1]} out of sight."
        )
    if config.memory.dtype != "float32" and dtype == "uint8":
        raise InputError(
            f"memory.dtype={config.memory.dtype} is for latents and other floats. The inputs are "
            "bytes, which the memory keeps as they are."
        )
