"""Holds the package's declarations of libkeel to keel.h, with the C compiler as the judge."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest

from keel import _c, _errors

INCLUDE = Path(__file__).parents[2] / "include"
HEADER = re.sub(r"/\*.*?\*/", "", (INCLUDE / "keel.h").read_text(), flags=re.S)
# What __builtin_classify_type says. Flags and enums are promoted to integers.
INTEGER, POINTER, REAL = 1, 5, 8


def c_name(struct):
    return "keel" + re.sub("[A-Z]", lambda letter: "_" + letter[0].lower(), struct.__name__)


def same_type(value, kind):
    """A C condition: the expression `value` is passed as ctypes passes a `kind`."""
    if issubclass(kind, ctypes.Array):
        return f"sizeof({value}) == {ctypes.sizeof(kind)}"
    if issubclass(kind, ctypes.Structure):
        return f"_Generic({value}, {c_name(kind)}: 1, default: 0)"
    if kind is ctypes.c_bool:
        return f"_Generic({value}, bool: 1, default: 0)"
    if issubclass(kind, ctypes._Pointer):
        return same_type(f"*({value})", kind._type_)
    group = {"P": POINTER, "z": POINTER, "f": REAL}.get(kind._type_, INTEGER)
    size = ctypes.sizeof(kind)
    return f"sizeof({value}) == {size} && __builtin_classify_type({value}) == {group}"


def struct_claims(struct):
    name = c_name(struct)
    for field, kind in struct._fields_:
        yield f"offsetof({name}, {field}) == {getattr(struct, field).offset}"
        yield same_type(f"(({name} *)0)->{field}", kind)
    # One that ends early must end between two fields.
    body = re.search(rf"typedef struct {name} {{(.*?)}}", HEADER, re.S)[1]
    ends = [f"offsetof({name}, {field})" for field in re.findall(r"(\w+);", body)]
    if struct._fields_[0][0] == "size" or struct in [_c.Error, _c.LogitBias, _c.TokenLogprob]:
        yield " || ".join(f"{end} == {ctypes.sizeof(struct)}" for end in [f"sizeof({name})", *ends])


def function_claims(name, result, parameters):
    c_result, c_parameters = re.search(
        rf"KEEL_API ([^(]*)\b{name}\((.*?)\);", HEADER, re.S
    ).groups()
    c_types = [re.sub(r"\w+$", "", each) for each in c_parameters.split(",") if each != "void"]
    yield f"{len(c_types)} == {len(parameters)}"
    for c_type, kind in zip([c_result, *c_types], [result, *parameters], strict=False):
        c_type = " ".join(c_type.split())
        if kind is None:
            yield f"__builtin_types_compatible_p({c_type}, void)"
        elif kind is ctypes.c_void_p:
            yield f"__builtin_classify_type(({c_type})0) == {POINTER}"
        else:
            yield same_type(f"({c_type})0", kind)


def refuted(claims):
    source = "#include <keel.h>\n" + "".join(f'_Static_assert({c}, "{c}");\n' for c in claims)
    command = ["cc", "-std=gnu11", "-fsyntax-only", "-w", f"-I{INCLUDE}", "-xc", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def test_the_declarations_are_those_of_the_header():
    names = vars(_c)
    structs = [kind for kind in ctypes.Structure.__subclasses__() if kind.__module__ == "keel._c"]
    claims = [f"KEEL_{name} == {value}" for name, value in names.items() if type(value) is int]
    assert len(structs) > 10 < len(claims)
    for struct in structs:
        claims += struct_claims(struct)
    for name, signature in _c.FUNCTIONS.items():
        claims += function_claims(name, *signature)
    assert refuted(claims) == ""


def test_each_status_has_its_exception():
    statuses = re.search(r"enum keel_status {(.*?)}", HEADER, re.S)[1]
    renamed = {"ModelFileError": "BAD_FILE", "DeviceError": "DEVICE_FAILURE"}
    ours = {
        renamed.get(kind.__name__, c_name(kind)[5:-6].upper()): str(status)
        for status, kind in _errors.BY_STATUS.items()
    }
    assert ours | {"OK": "0"} == dict(re.findall(r"KEEL_(\w+) = (\d+)", statuses))


@pytest.mark.parametrize(
    "fields",
    [
        [("bias", ctypes.c_float), ("token", ctypes.c_int32)],
        [("token", ctypes.c_int32), ("bias", ctypes.c_int32)],
        [("token", ctypes.c_int16), ("bias", ctypes.c_float)],
    ],
)
def test_a_wrong_struct_is_noticed(fields):
    wrong = type("LogitBias", (ctypes.Structure,), {"_fields_": fields})
    assert "static assertion failed" in refuted(struct_claims(wrong))
