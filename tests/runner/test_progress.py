from jaxcl.runner.progress import ProgressBar


def test_each_task_has_its_own_time_left_which_leaves_out_its_first_stretch(capsys):
    with ProgressBar(shown=True) as bar:
        training, latents = bar.add_task("", total=100), bar.add_task("", total=1)
        for now, task, done in [
            (50, latents, 0.5),  # Half was in the cache.
            (60, latents, 0.75),
            (200, training, 10),  # It has compiled.
            (210, training, 20),
        ]:
            bar.get_time = lambda now=now: now
            bar.update(task, completed=done)
            bar.show(task, "busy", milestone=True)
    assert capsys.readouterr().err.splitlines() == [
        " 50%  busy",
        " 75%  busy  0:00:10 left",
        " 10%  busy",
        " 20%  busy  0:01:20 left",
    ]


def test_a_bar_that_is_not_shown_writes_nothing(capsys):
    with ProgressBar(shown=False) as bar:
        bar.show(bar.add_task(""), "busy", milestone=True)
    assert capsys.readouterr() == ("", "")
