"""Draw the README's chart from the figures that `peers.py --json` wrote.

Usage: python benchmarks/chart.py FIGURES.json CHART.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {
    "All resident": "#c9ced6",
    "Overspill": "#1f6feb",
    "Overspill, pack=False": "#8cb4f5",
    "diffusers, tuned by hand": "#7d8590",
    "accelerate": "#7d8590",
}


def main(source: str, target: str) -> None:
    figures = json.loads(Path(source).read_text())
    seconds = figures["seconds"]
    plt.rcParams.update({"font.size": 10, "svg.hashsalt": "overspill"})
    figure, panels = plt.subplots(1, 3, figsize=(9.5, 2.4), sharey=True, layout="constrained")
    for panel, work in zip(panels, seconds["Overspill"], strict=True):
        times = [seconds[name][work] * 1e3 for name in COLOURS]
        edge = 1.45 * sorted(times)[-2]  # the slowest would flatten the rest, so it is cut off
        bars = panel.barh(
            list(COLOURS), [min(t, edge) for t in times], color=list(COLOURS.values())
        )
        for bar, time in zip(bars, times, strict=True):
            middle = bar.get_y() + bar.get_height() / 2
            if time > edge:
                panel.text(edge, middle, f"{time:,.0f} → ", ha="right", va="center", color="white")
            else:
                panel.text(time, middle, f" {time:,.0f}", va="center")
        panel.set(xlim=(0, edge), xticks=[])
        panel.set_title(f"{work}, ms", loc="left", fontsize=10)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(f"16 GB of random weights in 8 GiB, on an {figures['gpu']}. Shorter is faster.")
    figure.savefig(target, metadata={"Date": None} if target.endswith(".svg") else None)


if __name__ == "__main__":
    main(*sys.argv[1:])
