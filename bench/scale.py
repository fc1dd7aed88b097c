"""Time and peak memory of a whole study as the table grows: `python -m bench.scale 2500 25000 250000`."""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from drno import Model, Study
from drno.core.tiny import tiny


def study_of(rows: int, folder: Path) -> None:
    labels = [i % 2 == 0 for i in range(rows)]
    table = {"question": [f"What is {i}?" for i in range(rows)], "A": "red", "B": "blue", "answerable": labels}
    pd.DataFrame(table | {"answer": ["red" * label for label in labels]}).to_csv(folder / "table.csv", index=False)
    Study(folder / "table.csv", Model(*tiny("llama", depth=2))).compare(["none", "msp", "probe"]).table.to_csv()


if __name__ == "__main__":
    print("| items | CPU seconds | peak memory |\n|---|---|---|")
    for rows in sorted(map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as folder:
            os.environ["DRNO_HOME"], start = folder, time.process_time()
            study_of(rows, Path(folder))
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            print(f"| {rows:,} | {time.process_time() - start:.0f} | {peak:.2f} GB |", flush=True)
