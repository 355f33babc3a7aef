"""Load a model into MLX arrays, and print the seconds that it took without the imports."""

import argparse
import json
import time
from pathlib import Path

import mlx.core as mx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--adapter", type=Path, help="fuse this in, with lorafuse.load")
    arguments = parser.parse_args()
    if arguments.adapter:
        import lorafuse

        start = time.perf_counter()
        weights = dict(lorafuse.load(arguments.model, arguments.adapter))
    else:
        start = time.perf_counter()
        shards = arguments.model.glob("*.safetensors")
        weights = {name: array for shard in shards for name, array in mx.load(str(shard)).items()}
    mx.eval(weights)
    print(json.dumps({"seconds": time.perf_counter() - start}))


if __name__ == "__main__":
    main()
