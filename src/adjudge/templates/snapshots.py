"""Session snapshots: bindings, declared types and evidence in a versioned, checksummed JSON file.

A value is stored as `[type name, content]`. Loading resolves the name in a fixed table, so it imports and evaluates
nothing. Evidence is stored once per model call, in `calls`, and referenced by index: `[call]` is an `Evidence`, and
`[call, output]` is a `DecisionInfo`.
"""

import json
import operator
from collections.abc import Callable, Iterable
from dataclasses import astuple, fields
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from functools import reduce
from hashlib import sha256
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin
from uuid import UUID
from zoneinfo import ZoneInfo

from frozendict import frozendict
from pydantic import TypeAdapter

from adjudge.core.errors import SessionDumpError, SessionLoadError
from adjudge.core.evidence import DecisionInfo, Evidence
from adjudge.core.policy import Doubt
from adjudge.core.serialization import describe_unsupported_version, format_validation_error
from adjudge.rules.builders import Measurement
from adjudge.rules.judgments import Decided, Uncertain
from adjudge.storage.files import write_file_atomically
from adjudge.templates.scope import Binding
from adjudge.templates.types import Probability, TypeMarker, format_type_name, matches_type, unwrap_type

FORMAT = "adjudge-session"
FORMAT_VERSION = 2

_MAX_VALUE_DEPTH = 64
# An encoding function and a decoding function by type.
_SCALAR_CODECS: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: (hex, lambda text: int(text, 16)),
    float: (repr, float),
    complex: (repr, complex),
    bytes: (bytes.hex, bytes.fromhex),
    bytearray: (bytearray.hex, bytearray.fromhex),
    range: (lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    Decimal: (str, Decimal),
    UUID: (str, UUID),
    date: (date.isoformat, date.fromisoformat),
    timedelta: (lambda value: [value.days, value.seconds, value.microseconds], lambda parts: timedelta(*parts)),
    Doubt: (str, Doubt),
    Measurement: (astuple, lambda parts: Measurement(*parts[:-1], probabilities=tuple(parts[-1]))),  # type: ignore[misc]
}
_TIME_TYPES = (datetime, time)
_COLLECTION_TYPES = (list, tuple, set, frozenset)
_MAPPING_TYPES = (dict, frozendict)
_OTHER_TYPES = (NoneType, bool, str, object, Any, Decided, Uncertain, DecisionInfo)
# These class names are stored data.
_TYPES_BY_NAME: dict[str, Any] = {
    cls.__name__: cls for cls in (*_SCALAR_CODECS, *_TIME_TYPES, *_COLLECTION_TYPES, *_MAPPING_TYPES, *_OTHER_TYPES)
}

# The fields of `DecisionInfo` that are equal for all outputs of one call.
_FINGERPRINT_FIELDS = [field.name for field in fields(DecisionInfo) if field.name.endswith("_fingerprint")]
_CALL_FIELDS = ("call_id", "source", "inputs", "has_computed_inputs", *_FINGERPRINT_FIELDS)
_DECISION_INFO_ADAPTER = TypeAdapter(DecisionInfo)


class Snapshot(NamedTuple):
    """A session's top-level bindings, and the names of the fragments that it has executed."""

    bindings: dict[str, Binding]
    source_names: list[str]


def write_snapshot(snapshot: Snapshot, path: Path, prelude_names: Iterable[str]) -> None:
    """Write `snapshot` atomically with mode 0600, or raise `SessionDumpError` naming every unserialisable name."""
    encoder, bindings = _SnapshotEncoder(), {}
    error_messages = [f'"{name}" was defined by a prelude' for name in prelude_names]
    for name, binding in snapshot.bindings.items():
        try:
            bindings[name] = encoder.encode_binding(binding)
        except _UnserializableValueError as error:
            error_messages.append(f'"{name}" contains {error}')
    if error_messages:
        raise SessionDumpError(
            f"Cannot serialise the session: {'; '.join(error_messages)}. Use only built-in data types."
        )
    calls = [call for _, call in encoder.calls.values()]
    content = {"bindings": bindings, "calls": calls, "sources": snapshot.source_names}
    header = {"format": FORMAT, "version": _get_required_version(content), "checksum": _compute_checksum(content)}
    try:
        write_file_atomically(path, json.dumps(header | {"content": content}).encode(), is_private=True)
    except OSError as error:
        raise SessionDumpError(f"Cannot write {path}: {error.strerror}. The file is unchanged.") from None


def read_snapshot(path: Path) -> Snapshot:
    """Read and validate the entire snapshot at `path`, or raise `SessionLoadError`."""
    try:
        envelope = json.loads(path.read_bytes())
        _validate_envelope(envelope, path)
        content = envelope["content"]
        decoder = _SnapshotDecoder(content["calls"])
        bindings = {name: decoder.decode_binding(name, data) for name, data in content["bindings"].items()}
        return Snapshot(bindings, TypeAdapter(list[str]).validate_python(content["sources"]))
    except SessionLoadError:
        raise
    except OSError as error:
        raise SessionLoadError(f"Cannot read {path}: {error.strerror}.") from None
    except Exception as error:  # Any field of a corrupt file can have any type.
        reason = format_validation_error(error)
        raise SessionLoadError(f"{path} is corrupt, and was not loaded: {reason}. Restore it from a backup.") from None


def _validate_envelope(envelope: Any, path: Path) -> None:
    if not isinstance(envelope, dict) or envelope.get("format") != FORMAT:
        raise SessionLoadError(f"{path} is not a snapshot of an adjudge session. Check the path.")
    version, content = envelope["version"], envelope.get("content")
    if type(version) is int and version > FORMAT_VERSION:
        raise SessionLoadError(describe_unsupported_version(path, version, FORMAT_VERSION))
    if envelope["checksum"] != _compute_checksum(content):
        raise ValueError(f"the checksum {envelope['checksum']!r} does not match the content")
    if type(version) is not int or version != _get_required_version(content):
        raise ValueError(f"the version {version!r} does not match the content")


def _get_required_version(content: Any) -> int:
    """Return the lowest format version for `content`. Version 2 can contain evidence of version 2."""
    return 2 if any(call["evidence"]["version"] > 1 for call in content["calls"] if "evidence" in call) else 1


def _compute_checksum(content: object) -> str:
    return sha256(json.dumps(content).encode()).hexdigest()


class _UnserializableValueError(Exception):
    """A value has no encoding. The message is a noun phrase that describes it without calling its `repr`."""


class _SnapshotEncoder:
    """Converts bindings to JSON data, and accumulates their evidence in `calls`."""

    def __init__(self) -> None:
        self.calls: dict[str, tuple[int, dict[str, Any]]] = {}
        """The index and the JSON data of each model call, by call id."""
        self._mutable_ids: set[int] = set()

    def encode_binding(self, binding: Binding) -> dict[str, Any]:
        data = {"value": self._encode_value(binding.value), "type": self._encode_type(binding.type)}
        if not matches_type(binding.value, binding.type):
            raise _UnserializableValueError("a value that was mutated and no longer matches its declared type")
        return data | {"info": self._encode_value(binding.info)}

    def _encode_value(self, value: Any, depth: int = 0) -> Any:
        value_type = type(value)
        if value_type in (NoneType, bool, str):
            return value
        if depth > _MAX_VALUE_DEPTH:
            raise _UnserializableValueError(f"a value nested deeper than {_MAX_VALUE_DEPTH} levels")
        if value_type in (list, set, dict, bytearray):
            if id(value) in self._mutable_ids:
                raise _UnserializableValueError(f"a {value_type.__name__} that is aliased or contains itself")
            self._mutable_ids.add(id(value))
        return [value_type.__name__, self._encode_content(value, value_type, depth + 1)]

    def _encode_content(self, value: Any, value_type: type, depth: int) -> Any:
        if value_type in _SCALAR_CODECS:
            return _SCALAR_CODECS[value_type][0](value)
        if value_type in _TIME_TYPES and isinstance(value.tzinfo, NoneType | timezone | ZoneInfo):
            return [value.isoformat(), value.fold, getattr(value.tzinfo, "key", None)]
        if value_type in _COLLECTION_TYPES:
            return [self._encode_value(item, depth) for item in value]
        if value_type in _MAPPING_TYPES:
            return [[self._encode_value(key, depth), self._encode_value(item, depth)] for key, item in value.items()]
        if value_type is DecisionInfo:
            return self._add_decision_info(value)
        if value_type in (Decided, Uncertain):
            arguments = [self._encode_value(value.value, depth)] if value_type is Decided else []
            call_index, call = self._get_or_add_call(value.decision_id)
            if "evidence" not in call:
                call["evidence"] = json.loads(value.evidence.to_json())
            return [[call_index], value.key, *arguments]
        raise _UnserializableValueError(f"an object of type {value_type.__name__}")

    def _encode_type(self, declared_type: Any) -> Any:
        declared_type, metadata = unwrap_type(declared_type)
        origin, arguments = get_origin(declared_type) or declared_type, get_args(declared_type)
        if TypeMarker.PROBABILITY in metadata:
            return ["Probability"]
        if declared_type is ...:
            return ["..."]
        if origin is Literal:
            return ["Literal", *map(self._encode_value, arguments)]
        if not (origin is Union and arguments) and not any(origin is cls for cls in _TYPES_BY_NAME.values()):
            raise _UnserializableValueError(f"the declared type {format_type_name(declared_type)}")
        return [origin.__name__, *map(self._encode_type, arguments)]

    def _add_decision_info(self, info: DecisionInfo) -> list[int]:
        call_index, call = self._get_or_add_call(info.call_id)
        output_fields = {field.name: getattr(info, field.name) for field in fields(info)}
        call.update({name: output_fields.pop(name) for name in _CALL_FIELDS})
        if (output := self._encode_value(frozendict(output_fields))) not in call["outputs"]:
            call["outputs"].append(output)
        return [call_index, call["outputs"].index(output)]

    def _get_or_add_call(self, call_id: str) -> tuple[int, dict[str, Any]]:
        return self.calls.setdefault(call_id, (len(self.calls), {"call_id": call_id, "outputs": []}))


class _SnapshotDecoder:
    """Converts JSON data to bindings. Malformed data can raise any exception."""

    def __init__(self, calls: Any) -> None:
        self._evidence: dict[tuple[int, ...], tuple[str, Evidence]] = {}
        self._infos: dict[tuple[int, ...], DecisionInfo] = {}
        for call_index, call in enumerate(calls):
            if "evidence" in call:
                self._evidence[call_index,] = call["call_id"], Evidence.from_json(json.dumps(call["evidence"]))
            for output_index, output in enumerate(call["outputs"]):
                values = {**self._decode_value(output), **{name: call[name] for name in _CALL_FIELDS}}
                self._infos[call_index, output_index] = _DECISION_INFO_ADAPTER.validate_python(values)

    def decode_binding(self, name: str, data: Any) -> Binding:
        value, info = self._decode_value(data["value"]), self._decode_value(data["info"])
        declared_type = self._decode_type(data["type"])
        if not matches_type(value, declared_type) or not (info is None or _matches_evidence(name, value, info)):
            raise ValueError(f'"{name}" does not match its declared type or its evidence')
        return Binding.from_output(value, declared_type, info)

    def _decode_value(self, data: Any) -> Any:
        if isinstance(data, NoneType | bool | str):
            return data
        type_name, content = data
        value_type = _TYPES_BY_NAME[type_name]
        if value_type in _SCALAR_CODECS:
            return _SCALAR_CODECS[value_type][1](content)
        if value_type in _TIME_TYPES:
            time_value = value_type.fromisoformat(content[0]).replace(fold=content[1])
            return time_value if content[2] is None else time_value.replace(tzinfo=ZoneInfo(content[2]))
        if value_type in _COLLECTION_TYPES:
            return value_type(map(self._decode_value, content))
        if value_type in _MAPPING_TYPES:
            return value_type({self._decode_value(key): self._decode_value(item) for key, item in content})
        if value_type is DecisionInfo:
            return self._infos[tuple(content)]
        reference, key, *arguments = content
        call_id, evidence = self._evidence[tuple(reference)]
        if value_type not in (Decided, Uncertain) or (evidence.rules and key not in evidence.rules):
            raise ValueError(f"the judgment {key!r} does not match its evidence")
        return value_type(*map(self._decode_value, arguments), key=key, decision_id=call_id, evidence=evidence)

    def _decode_type(self, data: Any) -> Any:
        type_name, *arguments = data
        if type_name in ("Probability", "..."):
            return Probability if type_name == "Probability" else ...
        if type_name == "Literal":
            return Literal[tuple(map(self._decode_value, arguments))]
        argument_types = tuple(map(self._decode_type, arguments))
        if type_name == "Union":
            return reduce(operator.or_, argument_types)
        return _TYPES_BY_NAME[type_name][argument_types] if argument_types else _TYPES_BY_NAME[type_name]


def _matches_evidence(name: str, value: object, info: DecisionInfo) -> bool:
    if info.field_path != (name,):
        return False
    if type(value) is not bool or info.probability is None or info.threshold is None:
        return True
    return value is (info.probability > info.threshold if info.comparator == ">" else info.comparator == ">=")
