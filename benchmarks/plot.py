"""Draws the last results, as ratios to their peers, into the PNG file that is named."""

import json
import sys

import matplotlib.pyplot as plt
from measuring import RESULTS

WIDEST = 2.8  # longer bars are cut, and keep their number

parts = ("saving-*", "uploading", "consolidating")
files = [file for part in parts for file in sorted(RESULTS.glob(f"{part}.json"), reverse=True)]
rows = [row for file in files for row in json.loads(file.read_text()) if row["target"]][::-1]
figure, axes = plt.subplots(figsize=(9.5, 0.32 * len(rows) + 1.1), layout="constrained")
axes.barh(
    [f"{row['measure']} / {row['peer']}" for row in rows],
    [row["ratio"] for row in rows],
    color=["#2a7ab0" if row["ratio"] <= row["target"] else "#d9822b" for row in rows],
)
for place, row in enumerate(rows):
    at = min(max(row["ratio"], row["target"]) + 0.03, WIDEST - 0.25)
    axes.text(at, place, f"{row['ratio']:.2f}", va="center")
targets = [row["target"] for row in rows]
axes.scatter(targets, range(len(rows)), marker="|", s=220, color="black", label="target", zorder=3)
axes.set_xlabel("ours ÷ the peer in the same run (lower is better)")
axes.spines[["top", "right"]].set_visible(False)
axes.margins(y=0.02)
axes.set_xlim(0, WIDEST)
axes.legend(frameon=False)
figure.savefig(sys.argv[1], dpi=100)
