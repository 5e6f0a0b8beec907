"""From a config to the engine's `Run`, wherever the data comes from."""

from jaxcl.config.schema import Config, method_named
from jaxcl.core.augmentation import Augmentation
from jaxcl.core.optimizer import for_batch
from jaxcl.core.quantization import Quantization
from jaxcl.engine.spec import Run
from jaxcl.errors import InputError
from jaxcl.methods import switches
from jaxcl.methods.traits import traits_of
from jaxcl.models.network import Network
from jaxcl.models.settings import is_cached


def run(config: Config, method: str, seed: int, network: Network, rows: int | None = None) -> Run:
    """`config` is `for_method`. `rows` is how many the stream has to offer, if that is known."""
    recipe = method_named(config.recipes, method).replace(overrides=())
    pictures = can_shift(config, network.shape)
    augmented = config.augmentation != Augmentation()
    # An MLP gains nothing from warps and patches, and on top of crops and flips they cost accuracy.
    warps_help = network.spatial and not augmented
    recipe = switches.with_their_parts(recipe, config.optimizer, pictures, warps_help)
    traits, capacity = traits_of(recipe), config.memory.capacity(network.classes)
    # Room beyond the size of the data only holds padding, but a method's own rule may count it.
    if rows is not None and not traits.admits:
        stream, again = config.stream, traits.stores_each_step and not config.stream.online
        offers = max(stream.epochs, stream.first_task_epochs or 0) if again else 1
        capacity = min(capacity, rows * offers)
    augmentation = config.augmentation
    if recipe.augment and pictures and not augmented:
        augmentation = Augmentation.suiting(network.shape)
    replay_rows = min(config.memory.batch_size or config.stream.batch_size, capacity)
    packed = config.memory.dtype != "float32"
    return Run(
        seed=seed,
        method=recipe,
        optimizer=for_batch(config.optimizer, config.stream.batch_size),
        network=network,
        memory_size=capacity if recipe.replay else 0,
        replay_rows=replay_rows if recipe.replay else 0,
        class_balanced=config.memory.policy == "class_balanced",
        per_class=config.memory.per_class,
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
    scrambled = config.stream.scenario == "permuted" or is_cached(config.model)
    return len(shape) == 3 and not scrambled and config.model.input_dtype != "int32"


def check_inputs(config: Config, shape: tuple[int, ...], dtype: str) -> None:
    """Of what the trained layers are given."""
    config.augmentation.check(shape, dtype)
    if config.memory.dtype != "float32" and dtype != "float32":
        raise InputError(
            f"memory.dtype={config.memory.dtype} is for latents and other floats. The inputs are "
            f"{dtype}, which the memory keeps as they are. Set memory.dtype=float32."
        )
