"""Takes every GPU figure in ten minutes, on a machine without a network. CONTRIBUTING.md explains it.

python tools/gpu_kit pack --papers data/pubmed --model models/llama   # where there is a network
python tools/gpu_kit run --output results                             # on the GPU machine
"""

import argparse
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1])

from gpu_kit.kit import TREE  # noqa: E402
from gpu_kit.parts import PART_NAMES  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python tools/gpu_kit", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    pack = commands.add_parser("pack", help="write the wheels, a tokenizer and a dataset into one folder")
    pack.add_argument("--papers", nargs="+", required=True, metavar="INPUT", help="as `build` takes them")
    pack.add_argument("--model", required=True, metavar="NAME|DIR", help="its weights are not needed")
    pack.add_argument("--pairs", type=int, default=3000, help="default: %(default)s")
    pack.add_argument("--row-tokens", type=int, default=4096, help="default: %(default)s")
    run = commands.add_parser("run", help="check, measure, profile and train")
    run.add_argument(
        "--output", type=Path, required=True, metavar="DIR", help="gets results.json and log.txt"
    )
    run.add_argument("--minutes", type=float, default=9.5, help="for all parts; default: %(default)s")
    run.add_argument("--only", nargs="+", choices=PART_NAMES, metavar="PART", help=" ".join(PART_NAMES))
    run.add_argument("--layers", type=int, help="cut the models to this depth, for a rehearsal")
    for command in (pack, run):
        command.add_argument("--kit", type=Path, default=TREE / "kit", metavar="DIR", help="default: kit/")
    options = parser.parse_args()

    if options.command == "pack":
        from gpu_kit.pack import pack_kit

        pack_kit(options.kit, options.papers, options.model, options.pairs, options.row_tokens)
    else:
        from gpu_kit.run import run_kit

        run_kit(options.kit, options.output, options.minutes, options.only, options.layers)


if __name__ == "__main__":
    main()
