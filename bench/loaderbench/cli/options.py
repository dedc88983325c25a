"""Flags and workload keys, both read off the declaration of Case."""

import argparse
import contextlib
import reprlib
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from loaderbench.errors import UsageError, suggestion
from loaderbench.harness.case import Case


class CaseOption(NamedTuple):
    name: str
    annotation: Any
    kind: inspect.Type
    default: Any
    text: str
    group: str
    metavar: str | None
    sweep: bool
    sweep_text: str

    @property
    def flag(self) -> str:
        return "DATA" if self.name == "data" else "--" + self.name.replace("_", "-")

    def check(self, value: Any, where: str) -> Any:
        """Convert ``value``, which may still be text, to the option's type, or to a list if the option sweeps."""
        if self.sweep or isinstance(self.kind, inspect.VarTupleType):
            values = value if isinstance(value, list) else [value]
            if not values:
                raise UsageError(f"{where} is an empty list. Give a value or leave it out.")
            if self.sweep:
                return [self._one(item, where) for item in values]
            value = values
        return self._one(value, where)

    def _one(self, value: Any, where: str) -> Any:
        if isinstance(self.kind, inspect.FloatType):
            with contextlib.suppress(ValueError, TypeError):
                value = float(value)  # msgspec reads numbers as JSON has them, and so not ".5"
        try:
            return msgspec.convert(value, self.annotation, strict=False)
        except msgspec.ValidationError as error:
            if isinstance(self.kind, inspect.LiteralType):
                choices = list(map(str, self.kind.values))
                cause = f"Choose from {', '.join(choices)}.{suggestion(str(value), choices)}"
            else:
                cause = str(error).replace("`", "").replace(" | null", "").partition(", got")[0] + "."
            raise UsageError(f"{where} cannot be {reprlib.repr(value)}. {cause}") from None


def _option(field: msgspec.structs.FieldInfo) -> CaseOption:
    kind: Any = inspect.type_info(field.type)
    kind = kind.types[0] if isinstance(kind, inspect.UnionType) else kind
    return CaseOption(
        field.name, field.type, kind.type, field.default, kind.extra_json_schema["description"], **kind.extra
    )


OPTIONS = {field.name: _option(field) for field in msgspec.structs.fields(Case)}


def declare(
    parser: argparse.ArgumentParser,
    without: Collection[str] = (),
    sweeps: bool = True,
    defaults: dict[str, Any] | None = None,
) -> None:
    groups = {name: parser.add_argument_group(name) for name in dict.fromkeys(o.group for o in OPTIONS.values())}
    for option in OPTIONS.values():
        if option.name in without:
            continue
        several = (option.sweep and sweeps) or isinstance(option.kind, inspect.VarTupleType)
        default = (defaults or {}).get(option.name, option.default)
        shown = "" if default in (None, "", ()) else f" (default: {default})"
        text = option.text.partition(" (default")[0] if shown else option.text
        if sweeps and option.sweep_text:
            text += f"; {option.sweep_text}"
        details: dict[str, Any] = {
            "help": (text + shown).replace("%", "%%"),
            "default": argparse.SUPPRESS,
        }
        if isinstance(option.kind, inspect.BoolType):
            details["action"] = argparse.BooleanOptionalAction
        else:
            choices = [value for value in getattr(option.kind, "values", ()) if value != "loader"]
            details["metavar"] = option.metavar or "{" + ",".join(choices) + "}"
            if several:
                details |= {"nargs": "+", "action": "extend"}
        if option.name == "data":
            details.update(nargs="*" if sweeps else "?", action="store")
            groups[option.group].add_argument("data", **details)
        else:
            flags = ["-a", option.flag] if option.name == "annotations" else [option.flag]
            groups[option.group].add_argument(*flags, **details)
    parser.add_argument("--config", type=Path, metavar="FILE", help="a YAML workload; flags override it")
