"""`make demo`: builds two shards from the photos that scikit-image ships, captions them and prints the captions."""

import shutil
import subprocess
import sys
import textwrap
from importlib.resources import files
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

FOLDER = Path("out/demo")  # as in demo.toml
SHARDS = {
    "colour": ["astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png"],
    "grey": ["camera.png", "coins.png", "brick.png"],
}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)  # or a second demo would only skip finished shards
    (FOLDER / "shards").mkdir(parents=True)
    for shard, names in SHARDS.items():
        photos = [(files("skimage.data") / name).read_bytes() for name in names]
        pq.write_table(pa.table({"id": names, "image": photos}), FOLDER / "shards" / f"{shard}.parquet")

    print("$ shardgen run jobs/demo.toml", flush=True)
    if code := subprocess.run([sys.executable, "-m", "shardgen", "run", "jobs/demo.toml"]).returncode:
        sys.exit(code)

    for row in pq.read_table(FOLDER / "captions").to_pylist():
        print(f"\n{row['id']} ({row['status']})")
        print(textwrap.fill(row["generated_text"] or row["error"], 100, initial_indent="  ", subsequent_indent="  "))


if __name__ == "__main__":
    main()
