"""Try each kind of fix, the pytest plugin and the raising of dots on kernel libraries. It needs no GPU.

They are downloaded into a temporary folder, which goes when it ends. Name steps to run only those.

No fix leaves an undefined name in the two libraries. The last column counts the changed kernels that some of
their functions launch, and that then compile with no dot in TF32 unasked.

    flags                                           calls changed   findings left   kernels
    --fix-findings                                            145              56        20
    --fix-findings --strict --precision PRECISION           1,385             257        93
    --fix                                                     504             162        25
    --fix --precision PRECISION                             1,568              51        95
"""

import argparse
import ast
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

HERE = Path(__file__).parent
LIBRARIES = {"fla": "fla-core==0.6.2", "liger_kernel": "liger-kernel==0.8.7"}
OTHERS = ["einops", "openfold3==0.5.0"]
"""What the libraries need, and a library that only the raising is tried on."""
TARGETS = ("sm_90", "gfx942")
FEWEST_KERNELS = 20

# The flags, and the type of the inputs. A fix that leaves the caller's dots bare is for callers in 16 bits.
FIXES = {
    "findings": ("--fix-findings", "bfloat16"),
    "strict-findings": ("--fix-findings --strict --precision PRECISION", "float32"),
    "fix": ("--fix", "bfloat16"),
    "fix-all": ("--fix --precision PRECISION", "float32"),
}

failures: list[str] = []


def expect(holds: object, claim: str) -> None:
    print(f"  {'ok    ' if holds else 'FAILED'} {claim}", flush=True)
    if not holds:
        failures.append(claim)


def run(folder: Path, *arguments: object) -> subprocess.CompletedProcess[str]:
    """A Python module, which finds the libraries in that folder."""
    paths = [str(folder), str(folder.parent / "needs"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def changed(original: Path, name: str, flags: str) -> tuple[Path, subprocess.CompletedProcess[str]]:
    folder = shutil.copytree(original, original.with_name(name))
    done = run(folder, "dotwise", "lint", "--format", "json", *flags.split(), *LIBRARIES)
    print(f"{flags}: {done.stderr.splitlines()[-1]}")
    expect(": error:" not in done.stderr, "every file was read and written")
    return folder, done


def touched_files(original: Path, folder: Path) -> list[Path]:
    files = (path.relative_to(original) for path in original.rglob("*.py"))
    return [each for each in files if (original / each).read_bytes() != (folder / each).read_bytes()]


def undefined_names(folder: Path, files: list[Path]) -> Counter[tuple[str, str]]:
    """Count the undefined names in each file. Code that does not parse counts too."""
    done = run(folder, "ruff", "check", "--isolated", "--select", "F821", "--output-format", "json", *files)
    return Counter((os.path.relpath(x["filename"], folder), x["message"]) for x in json.loads(done.stdout))


def kernels(path: Path) -> dict[str, str]:
    functions = (each for each in ast.walk(ast.parse(path.read_bytes())) if isinstance(each, ast.FunctionDef))
    return {x.name: ast.dump(x) for x in functions if any("jit" in ast.unparse(y) for y in x.decorator_list)}


def check_fix(original: Path, name: str) -> None:
    flags, dtype = FIXES[name]
    folder, done = changed(original, name, flags)
    files = touched_files(original, folder)
    new = undefined_names(folder, files) - undefined_names(original, files)
    (control := Path(folder, "control.py")).write_text("tl.dot(a, b, input_precision=PRECISION)")
    assert undefined_names(folder, [control]), "Ruff finds no undefined name where there is one"
    expect(files and not new, f"{len(files)} files are touched, and have {new.total()} new undefined names")
    if "--fix-findings" in flags:
        left = [f"{each['path']}:{each['line']}:{each['column']}: note:" for each in json.loads(done.stdout)]
        expect(all(each in done.stderr for each in left), f"each of the {len(left)} findings left has a note")
        expect(not any(b"dotwise" in (folder / each).read_bytes() for each in files), "none needs dotwise")

    touched = [
        (".".join(path.with_suffix("").parts), kernel)
        for path in files
        for before in [kernels(original / path)]
        for kernel, after in kernels(folder / path).items()
        if after != before[kernel]
    ]
    (listed := folder / "touched.json").write_text(json.dumps(touched))

    def compile_for(target: str) -> subprocess.CompletedProcess[str]:
        return run(
            folder, "dotwise", "inspect", "--format", "json", HERE / "launches.py", target, dtype, listed
        )

    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(compile_for, TARGETS))
    sound = set.intersection(*(without_tf32(*each, touched) for each in zip(TARGETS, runs, strict=True)))
    claim = (
        f"{len(sound)} touched kernels, all launched by their library, compile with no dot in TF32 unasked"
    )
    expect(len(sound) >= FEWEST_KERNELS, claim)


def without_tf32(target: str, done: subprocess.CompletedProcess[str], touched: list[Any]) -> set[Any]:
    expect(not done.returncode, f"every call of the libraries' functions compiles for {target}")
    if done.returncode:
        print(done.stderr[-3000:])
        return set()
    compiled, unsound = set(), set()
    for dot in json.loads(done.stdout):
        module = ".".join(Path(dot["path"]).with_suffix("").parts)
        kernel = next((x for x in touched if module.endswith(x[0]) and dot["function"] == x[1]), None)
        compiled.add(kernel)
        if dot["refusal"]:
            unsound.add(kernel)
            print(f"         refused on {target}: {Path(dot['path']).name}:{dot['line']}")
        if dot["runs_as"] in ("tf32", "tf32rn") and not dot["asked"]:
            unsound.add(kernel)
            print(f"         still in TF32 on {target}: {Path(dot['path']).name}:{dot['line']}")
    return compiled - unsound - {None}


def check_comments(original: Path) -> None:
    folder, done = changed(original, "noqa", "--add-noqa --strict")
    files = touched_files(original, folder)
    trees = ([ast.dump(ast.parse((top / each).read_bytes())) for top in (original, folder)] for each in files)
    expect(files and all(before == after for before, after in trees), f"{len(files)} files got only comments")
    expect(not done.returncode, "no finding is left")


def check_plugin(original: Path) -> None:
    folder, _ = changed(original, "tested", "--fix-findings --strict")
    for target in TARGETS:
        pytest = ("pytest", "-qs", "-p", "no:cacheprovider", f"--dotwise-target={target}", HERE / "suite.py")
        fixed, unfixed = run(folder, *pytest), run(original, *pytest)
        print(*(f"         {x}" for x in fixed.stdout.splitlines() if " kernels ran" in x), sep="\n")
        expect(not fixed.returncode, f'as {target}, the tests pass with the dots at "ieee"')
        failed = [each for each in unfixed.stdout.splitlines() if each.startswith("FAILED")]
        only_those = len(failed) == 2 and all("test_float32_product" in each for each in failed)
        expect(only_those and "TF32's error" in unfixed.stdout, "those of float32 fail with the dots in TF32")


def check_raising(original: Path) -> None:
    print('enable("highest"), with no edit:')
    for target in TARGETS:
        options = ("-qs", "-p", "no:cacheprovider", f"--dotwise-target={target}")
        done = run(original, "pytest", *options, HERE / "raised.py")
        print(*(f"         {x}" for x in done.stdout.splitlines() if " errs by " in x), sep="\n")
        expect(not done.returncode, f"as {target}, each library has float32's error")


def main() -> None:
    steps = {"noqa": check_comments, "plugin": check_plugin, "raising": check_raising}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=", ".join([*FIXES, *steps]))
    chosen = parser.parse_args().steps or [*FIXES, *steps]
    if unknown := set(chosen) - {*FIXES, *steps}:
        parser.error(f"there is no step {unknown.pop()!r}")
    with TemporaryDirectory() as scratch:
        original = Path(scratch, "original").resolve()
        for folder, packages in ((original, LIBRARIES.values()), (original.with_name("needs"), OTHERS)):
            install = ["install", "--quiet", "--no-deps", "--no-compile", "--target", folder, *packages]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        for name in chosen:
            check_fix(original, name) if name in FIXES else steps[name](original)
    sys.exit(f"{len(failures)} checks failed" if failures else 0)


if __name__ == "__main__":
    main()
