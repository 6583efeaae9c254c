"""What compiling adds to a first job: python benchmarks/compiling.py [avx2] [run flags]"""

import os
import sys
import time

from common import MEDIUM, SMALL, new_out, run_ours, summary_of

AVX2 = {"NUMBA_CPU_NAME": "znver2", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"}


def timed(flags):
    began = time.perf_counter()
    out = run_ours(flags)
    return time.perf_counter() - began, out


def main(*flags):
    if flags[:1] == ("avx2",):
        os.environ |= AVX2
        flags = flags[1:]
    # Models of any size need the same kernels, and small ones load in a steadier time.
    flags = ["--workers", SMALL, MEDIUM, "--draft", SMALL, "--max-new-tokens", "16", *flags]
    os.environ["NUMBA_CACHE_DIR"] = str(cache := new_out())
    (cold, out), (warm, _) = timed(flags), timed(flags)
    generating = (out / "summary.json").stat().st_mtime - summary_of(out)["generation_seconds"]
    late = [path.name for path in cache.rglob("*.nbc") if path.stat().st_mtime > generating]
    print(f"First job {cold:.1f} s, second {warm:.1f} s: {cold - warm:.1f} s of compiling")
    print("Compiled during generation:", ", ".join(late) or "nothing")


if __name__ == "__main__":
    main(*sys.argv[1:])
