"""Canonical JSON, hashes and schema checks. No IO.

This package is internal. Import public names from `salvor_core`.
"""

from .canonical import (
    MAX_DEPTH,
    MAX_VALUE_BYTES,
    MAX_WRAPPED_DEPTH,
    Json,
    as_text,
    canonical_json,
    clone,
    decode,
    encode,
    hash_value,
    ordered_json,
    same_json,
    serialize,
    serialize_recorded,
    sort_keys,
    to_json,
)
from .display import brief, brief_json, printable, short_hash
from .errors import InvalidValue, LimitExceeded, SalvorError, describe_exception
from .forms import Form
from .hints import typed_dict_keys
from .labels import InvalidLabels, validate_labels
from .names import check_names, check_withheld
from .near_miss import is_near_miss
from .outputs import FieldNotRecorded, TypedOutput, parse_as
from .schema import (
    SchemaViolation,
    Violation,
    join_violations,
    json_path,
    require_schema,
    schema_problem,
    validate_against_schema,
    validate_answer,
)
from .secrets import masked
from .shapes import clean_text
from .shown import spell_out
from .text import parse_json
from .toml import parse_toml
from .typed import Typed, TypedFields, check_intact, is_plain, to_input

__all__ = [
    "MAX_DEPTH",
    "MAX_VALUE_BYTES",
    "MAX_WRAPPED_DEPTH",
    "FieldNotRecorded",
    "Form",
    "InvalidLabels",
    "InvalidValue",
    "Json",
    "LimitExceeded",
    "SalvorError",
    "SchemaViolation",
    "Typed",
    "TypedFields",
    "TypedOutput",
    "Violation",
    "as_text",
    "brief",
    "brief_json",
    "canonical_json",
    "check_intact",
    "check_names",
    "check_withheld",
    "clean_text",
    "clone",
    "decode",
    "describe_exception",
    "encode",
    "hash_value",
    "is_near_miss",
    "is_plain",
    "join_violations",
    "json_path",
    "masked",
    "ordered_json",
    "parse_as",
    "parse_json",
    "parse_toml",
    "printable",
    "require_schema",
    "same_json",
    "schema_problem",
    "serialize",
    "serialize_recorded",
    "short_hash",
    "sort_keys",
    "spell_out",
    "to_input",
    "to_json",
    "typed_dict_keys",
    "validate_against_schema",
    "validate_answer",
    "validate_labels",
]
