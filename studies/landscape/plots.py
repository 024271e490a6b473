"""The one kind of plot that the landscape studies share: default against tuned, in panels."""

from matplotlib.figure import Figure

from studies import DOCS

GREY, GREEN = "#9aa5b1", "#1d7a5a"


def paired_bars(name: str, panels: dict[str, dict[str, tuple[float, float]]]) -> None:
    """Each panel maps a row's label to its default and tuned samples per second."""
    rows = max(map(len, panels.values()))
    figure = Figure(figsize=(max(6, 3.4 * len(panels)), 1.4 + 0.42 * rows), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axis, (title, values) in zip(axes, panels.items(), strict=True):
        for column, (label, colour) in enumerate((("default", GREY), ("tuned", GREEN))):
            places = [at + 0.4 * column - 0.2 for at in range(len(values))]
            widths = [pair[column] for pair in values.values()]
            axis.bar_label(
                axis.barh(places, widths, 0.38, color=colour, label=label),
                fmt="%.0f",
                padding=2,
                size=8,
            )
        axis.set(
            title=title, xlabel="samples/s", yticks=range(len(values)), yticklabels=list(values)
        )
        axis.margins(x=0.15)
    axes[0].invert_yaxis()
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.savefig(DOCS / f"{name}.png", dpi=100)
