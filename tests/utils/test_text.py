from jaxcl.utils.text import aligned


def test_cells_are_aligned_by_their_width_on_a_terminal_and_are_never_markup():
    lines = [["[red]a[/]", "1"], ["日本", ":cat:"], ["", "2 "]]
    assert aligned(lines) == ["[red]a[/]      1", "日本       :cat:", "              2 "]
