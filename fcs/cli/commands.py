"""What each command does. Results go to standard output, and the rest to standard error."""

import dataclasses
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import fcs
from fcs.cli.arguments import UsageError
from fcs.engine.plan.choices import method_name
from fcs.errors import FcsValueError, listed
from fcs.io import writing
from fcs.io.atomic import replacing, writable
from fcs.io.cells import FileColumn
from fcs.io.options import FORMATS, ReadOptions, format_of, split_by_column
from fcs.io.reading import frame_of_columns, read_file, read_long_file
from fcs.results.mids import record_of


def run_methods(arguments: Namespace) -> None:
    rows = [
        (name, own.plugin, ", ".join(own.kinds), own.problem or ", ".join(own.options))
        for name, own in fcs.list_methods().iterrows()
    ]
    print(_align(("method", "plugin", "imputes", "options"), rows))


def run_pattern(arguments: Namespace) -> None:
    columns = read_file(_read_options(arguments))
    data = frame_of_columns(columns)
    print(f"{len(data):,} rows, {fcs.ncc(data):,} of them complete\n\n{_column_table(columns)}")
    table = fcs.md_pattern(data)
    counts, names = table.index[:-1].to_numpy(int), table.columns[:-1].map(_show).to_numpy()
    commonest = (-counts).argsort(kind="stable")[: arguments.top]
    rows = [
        (count, ", ".join(names[observed == 0]) or "(nothing)")
        for count, observed in zip(
            counts[commonest].tolist(), table.to_numpy()[commonest, :-1], strict=True
        )
    ]
    print("\n" + _align(("rows", "missing"), rows))
    if rarer := len(counts) - len(rows):
        print(f"and {rarer:,} rarer patterns; --top {len(counts)} shows all")


def run_impute(arguments: Namespace) -> None:
    output, model = arguments.output, _model(arguments)
    if not (output or arguments.save or arguments.report or model):
        output = writing.STANDARD_OUTPUT
    if model and (output == writing.STANDARD_OUTPUT or arguments.m < 2):
        raise UsageError("--model needs -m 2 or more, and standard output for its table.")
    others = {f"--{name}": getattr(arguments, name) for name in ("save", "report", "checkpoint")}
    _check_targets(arguments.file, {"-o": output, **others})
    options = _read_options(arguments)
    columns = read_file(options)
    data = frame_of_columns(columns)
    if output:
        writing.check_long(output, data, arguments.m)
    imp = _impute(data, options.carried(list(data)), arguments)
    if not arguments.quiet:
        heading = f"{len(data):,} rows, m {imp.m}, maxit {imp.iteration}"
        methods = [method_name(imp.method.get(name, "")) for name in data]
        print(f"{heading}, seed {imp.seed}\n\n{_column_table(columns, methods)}\n", file=sys.stderr)
    if arguments.save:
        imp.save(arguments.save)
    if output:
        writing.write_long(record_of(imp), columns, output, options)
    pooled = model and imp.with_(model).pool()
    if arguments.report:
        imp.report(arguments.report, pooled, **_scale(arguments))
    if model:
        _print_pooled(_summary(pooled, arguments))


def run_pool(arguments: Namespace) -> None:
    model = _model(arguments)
    _check_targets(arguments.file, {"-o": arguments.output})
    table = _summary(_load(arguments).with_(model).pool(), arguments)
    if arguments.output == writing.STANDARD_OUTPUT:
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
        table.to_csv(sys.stdout, lineterminator="\n")
        return
    if arguments.output:
        with replacing(arguments.output) as draft:
            table.to_csv(draft, lineterminator="\n")
    _print_pooled(table)


def run_report(arguments: Namespace) -> None:
    model = _model(arguments)
    _check_targets(arguments.file, {"--output": arguments.output})
    imp = _load(arguments)
    imp.report(arguments.output, model and imp.with_(model).pool(), **_scale(arguments))


def _read_options(arguments: Namespace) -> ReadOptions:
    format = arguments.format or format_of(arguments.file)
    if format is None:
        raise FcsValueError(
            f"The suffix of {arguments.file} names no format that fcs reads. If it is one of "
            f"{', '.join(FORMATS)}, give --format; save an .xls or .ods file as .xlsx."
        )
    names = {field.name for field in dataclasses.fields(ReadOptions)}
    given = {name: value for name, value in vars(arguments).items() if name in names}
    return ReadOptions(**{**given, "format": format})


def _check_targets(source: Path, targets: dict[str, Path | None]) -> None:
    """Raise, before any work, unless each option names a file of its own that is not the input."""
    taken = {"the input": source}
    for flag, given in targets.items():
        if given is None or (flag, given) == ("-o", writing.STANDARD_OUTPUT):
            continue
        if given == writing.STANDARD_OUTPUT:
            raise FcsValueError(f"{flag} needs a file's name; it cannot write to standard output.")
        path = writable(given, flag)
        for owner, other in taken.items():
            are_there = path.exists() and other.exists()
            if path == other.resolve() or (are_there and path.samefile(other)):
                raise FcsValueError(f"{flag} {given} is the same file as {owner}. Choose another.")
        if not os.access(path.parent, os.W_OK):
            raise FcsValueError(f"{flag} {given} is in a folder that cannot be written to.")
        taken[flag] = path


def _impute(data: pd.DataFrame, carried: list[str], arguments: Namespace) -> "fcs.Mids":
    given = dict(split_by_column(arguments.method, list(data), "--method"))
    everywhere = dict.fromkeys(data, given.pop(None)) if None in given else {}
    method = {**everywhere, **given, **dict.fromkeys(carried, "")}
    if empty := [name for name in data if data[name].isna().all() and name not in method]:
        subject = f"Column {empty[0]!r} has" if len(empty) == 1 else f"Columns {listed(empty)} have"
        cure = " ".join(f"--carry {name!r}" for name in empty)
        raise FcsValueError(f"{subject} no values to impute from. Give {cure}.")
    predictors = None
    if carried or arguments.formula:  # Without a matrix, only the formulas' targets are imputed.
        predictors = fcs.make_predictor_matrix(data)
        predictors.loc[:, carried] = 0
    return fcs.mice(
        data,
        arguments.m,
        method=method,
        predictor_matrix=predictors,
        formulas=arguments.formula or None,
        maxit=arguments.maxit,
        seed=arguments.seed,
        n_jobs=arguments.jobs,
        print_flag=not arguments.quiet and sys.stderr.isatty(),
        checkpoint=arguments.checkpoint,
    )


def _load(arguments: Namespace) -> "fcs.Mids":
    options = _read_options(arguments)
    if options.format == "run":
        return fcs.load(arguments.file)
    columns = read_long_file(options)
    imp = fcs.as_mids(frame_of_columns(columns))
    original = [FileColumn(series) for _, series in imp.data.items()]
    print(f"{imp.m} imputations\n\n{_column_table(original)}\n", file=sys.stderr)
    return imp


def _model(arguments: Namespace) -> Any:
    if arguments.model is None:
        if arguments.fit or arguments.family or arguments.exponentiate:
            raise UsageError("--fit, --family and --exponentiate need a --model.")
        return None
    fit = arguments.fit or ("glm" if arguments.family else "lm")
    if arguments.family and fit != "glm":
        raise UsageError(f"--family is for glm, not {fit}.")
    family = {"family": arguments.family} if arguments.family else {}
    return getattr(fcs, fit)(arguments.model, **family)


def _scale(arguments: Namespace) -> dict[str, Any]:
    return {"conf_level": arguments.conf_level, "exponentiate": arguments.exponentiate}


def _summary(pooled: "fcs.Mipo", arguments: Namespace) -> pd.DataFrame:
    table = pooled.summary(conf_int=True, **_scale(arguments))
    return table.assign(fmi=pooled.pooled["fmi"])


def _print_pooled(table: pd.DataFrame) -> None:
    print(_align(("term", *table), list(table.itertuples())))


def _column_table(columns: Sequence[FileColumn], methods: Sequence[str] = ()) -> str:
    rows: list[tuple[Any, ...]] = [
        (column.name, column.kind, int(column.values.isna().sum())) for column in columns
    ]
    if not methods:
        return _align(("column", "type", "missing"), rows)
    rows = [(*row, method) for row, method in zip(rows, methods, strict=True)]
    return _align(("column", "type", "missing", "method"), rows)


def _show(value: Any) -> str:
    """Spell a cell of a table, so that a name can neither break a line nor steer the terminal."""
    text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)


def _align(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Lay out a whole table, with text to the left and numbers to the right."""
    columns = []
    for values in zip(header, *rows, strict=True):
        cells = list(map(_show, values))
        pad = str.rjust if isinstance(values[-1], int | float) else str.ljust
        width = max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))
