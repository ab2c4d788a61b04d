"""Times a build of the paper's size on a generated corpus, cold and warm, and one of a tenth of that size."""

import argparse
import shutil
from pathlib import Path

from build_timing import build, only_write
from synthetic_bulk import write_synthetic_corpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True, help="a model's name or folder")
    parser.add_argument("--pairs", type=int, default=4_000_000)
    parser.add_argument("--papers", type=int, default=20_000_000)
    parser.add_argument(
        "--words", type=int, default=114, help="in an abstract; this gives 1.8B Llama 3 tokens"
    )
    parser.add_argument("--work", type=Path, required=True, help="a scratch folder; the corpus is kept there")
    parser.add_argument("--partners", type=int, default=1, help="also build as many pairs with so many")
    options = parser.parse_args()
    corpus = options.work / f"corpus-{options.papers}-{options.words}"
    if not (corpus / "manifest.json").exists():
        write_synthetic_corpus(corpus, options.papers, 10 * options.papers, words=options.words)

    seconds, manifests = [], []
    builds = [(options.pairs // 10, True, 1), (options.pairs, True, 1), (options.pairs, False, 1)]
    builds += [(options.pairs, cold, options.partners) for cold in (True, False) if options.partners > 1]
    for pairs, cold, partners in builds:
        timing, manifest = build(corpus, options.tokenizer, pairs, options.work, cold, f"partners={partners}")
        manifests.append(manifest)
        seconds.append(timing.seconds)
        arms = ", ".join(
            f"{name} {arm['tokens']:,} ({arm['fill']:.3%} full)" for name, arm in manifest["arms"].items()
        )
        state = ("cold" if cold else "warm") + (f", {partners} partners" if partners > 1 else "")
        print(
            f"{pairs:,} pairs, {state}: {timing.seconds:.1f} s, {timing.peak_gb:.2f} GB; {arms}", flush=True
        )
    shutil.rmtree(options.work / "cache")
    plain, streamed = only_write(manifests[2], options.work)
    print(f"only writing: {plain:.1f} s, and {streamed:.1f} s streamed")
    print(f"ten times the pairs took {seconds[1] / seconds[0]:.1f} times as long")
    print(f"warm: {plain / seconds[2]:.2f} of only writing, {streamed / seconds[2]:.2f} of it streamed")


if __name__ == "__main__":
    main()
