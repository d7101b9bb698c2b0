"""Writes api.rs and abi.c, which compile only while everything that is public today still is.

Run it from a checkout of a release: `python3 crates/cli/tests/release/generate.py`. It reads the JSON that
rustdoc writes, whose format is not stable; this reads that of Rust 1.95. Its output needs only a
stable compiler.
"""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Json = dict[str, Any]

CRATES = ["vaddr", "vaddr-tensor", "vaddr-rpc", "vaddr-caffe", "vaddr-testkit"]
# Stable Rust cannot name the first three, and `Drop` is no part of an interface.
SKIPPED_TRAITS = {"Freeze", "UnsafeUnpin", "StructuralPartialEq", "Drop"}
NOTICE = "generate.py wrote this from a release. Do not edit it to make a change compile."


class PrivateName(Exception):
    """A signature mentions an item that has no public path."""


class Rust:
    """Spells the items of one crate as Rust code that uses them."""

    def __init__(self, doc: Json, public: dict[str, str]) -> None:
        self.doc = doc
        # The public path of each item of all crates so far, by the path of its definition.
        self.public = public
        self.self_type = "Self"
        self.exports = sorted(self.walk(self.item(doc["root"]), self.item(doc["root"])["name"]), key=lambda e: e[0])
        for path, id_ in sorted(self.exports, key=lambda export: export[0].count(":")):
            if str(id_) in doc["paths"]:
                public.setdefault("::".join(doc["paths"][str(id_)]["path"]), path)

    def item(self, id_: int) -> Json:
        return self.doc["index"][str(id_)]

    def walk(self, module: Json, prefix: str) -> Iterator[tuple[str, int]]:
        for id_ in module["inner"]["module"]["items"]:
            name = self.item(id_)["name"]
            if use := self.item(id_)["inner"].get("use"):
                name, id_ = use["name"], use["id"]
                if use["is_glob"]:
                    yield from self.walk(self.item(id_), prefix)
                    continue
            yield f"{prefix}::{name}", id_
            if "module" in self.doc["index"].get(str(id_), {}).get("inner", {}):
                yield from self.walk(self.item(id_), f"{prefix}::{name}")

    def name_of(self, id_: int) -> str | None:
        """None for an item that a user cannot name, such as the supertrait of a sealed trait."""
        parts = self.doc["paths"].get(str(id_), {}).get("path")
        if not parts or parts[0].startswith("vaddr"):
            return self.public.get("::".join(parts or []))
        if parts[0] in ("std", "core", "alloc"):
            return "::".join(["std", *parts[1 : 3 if parts[1] == "os" else 2], parts[-1]])
        return ("vaddr_tensor::" if parts[0] == "ndarray" else "") + f"{parts[0]}::{parts[-1]}"

    def path(self, path: Json, extra: tuple[str, ...] = ()) -> str:
        name, args = self.name_of(path["id"]), path["args"] or {}
        if name is None:
            raise PrivateName(path["path"])
        if call := args.get("parenthesized"):
            return f"{name}({', '.join(map(self.type, call['inputs']))}){self.output(call)}"
        given = args.get("angle_bracketed", {"args": [], "constraints": []})
        spelt = [
            self.type(arg["type"]) if "type" in arg else arg.get("lifetime") or arg["const"]["expr"] for arg in given["args"]
        ]
        spelt += [f"{c['name']} = {self.type(c['binding']['equality']['type'])}" for c in given["constraints"]]
        return name + angled([*spelt, *extra])

    def output(self, signature: Json) -> str:
        return f" -> {self.type(signature['output'])}" if signature["output"] else ""

    def bounds(self, bounds: list[Json]) -> str:
        return " + ".join(map(self.bound, bounds))

    def bound(self, bound: Json) -> str:
        ((kind, it),) = bound.items()
        if kind == "trait_bound":
            return binder(it) + "?" * (it["modifier"] == "maybe") + self.path(it["trait"])
        return it if kind == "outlives" else f"use<{', '.join(name for arg in it for name in arg.values())}>"

    def type(self, type_: Json) -> str:
        ((kind, it),) = type_.items()
        match kind:
            case "resolved_path":
                return self.path(it)
            case "generic" | "primitive":
                return {"Self": self.self_type, "never": "!"}.get(it, it)
            case "tuple":
                return "(" + ", ".join(map(self.type, it)) + "," * (len(it) == 1) + ")"
            case "slice":
                return f"[{self.type(it)}]"
            case "array":
                return f"[{self.type(it['type'])}; {it['len']}]"
            case "raw_pointer":
                return f"*{'mut' if it['is_mutable'] else 'const'} {self.type(it['type'])}"
            case "borrowed_ref":
                target = self.type(it["type"])
                target = f"({target})" if target.startswith(("dyn ", "impl ")) else target
                return "&" + (it["lifetime"] + " " if it["lifetime"] else "") + "mut " * it["is_mutable"] + target
            case "impl_trait":
                return "impl " + self.bounds(it)
            case "dyn_trait":
                traits = [binder(one) + self.path(one["trait"]) for one in it["traits"]]
                return "dyn " + " + ".join(filter(None, [*traits, it["lifetime"]]))
            case "function_pointer":
                inputs = ", ".join(self.type(type_) for _, type_ in it["sig"]["inputs"])
                return f"{binder(it)}{'unsafe ' * it['header']['is_unsafe']}fn({inputs}){self.output(it['sig'])}"
            case "qualified_path":
                return f"{self.type(it['self_type'])}::{it['name']}"
        raise ValueError(type_)

    def generics(self, *all_generics: Json) -> tuple[list[str], list[str], str]:
        """The declarations of the parameters, their names, and the `where` clause."""
        lifetimes, others, clauses = [], [], []
        for generics in all_generics:
            for param in generics["params"]:
                name, ((kind, it),) = param["name"], param["kind"].items()
                if kind == "lifetime":
                    lifetimes.append((name, name))
                    clauses += [f"{name}: {other}" for other in it["outlives"]]
                elif kind == "const":
                    others.append((f"const {name}: {self.type(it['type'])}", name))
                elif not it["is_synthetic"]:
                    others.append((name, name))
                    clauses += [f"{name}: {self.bounds(it['bounds'])}"] * bool(it["bounds"])
            for predicate in generics["where_predicates"]:
                it = predicate["bound_predicate"]
                clauses.append(f"{binder(it)}{self.type(it['type'])}: {self.bounds(it['bounds'])}")
        params = list(dict.fromkeys(lifetimes + others))
        return [p[0] for p in params], [p[1] for p in params], f" where {', '.join(clauses)}" * bool(clauses)

    def function(self, name: str, function: Json, *outer: Json, callee: str = "", this: str = "") -> str:
        """A function with the same signature, which calls `callee` or else implements a trait's method."""
        declared, _, where = self.generics(*outer, function["generics"])
        declared += [f"This: {this}"] * bool(this)
        header, inputs = function["header"], function["sig"]["inputs"]
        names = ["self" if given == "self" and not callee else f"a{i}" for i, (given, _) in enumerate(inputs)]
        types = [self.type(type_) for _, type_ in inputs]
        output = self.output(function["sig"])
        if callee and inputs and inputs[0][0] == "self" and types[0].startswith("&") and types[0][1] != "'":
            # Without `self`, the lifetime that the result borrows must be spelt out.
            declared, types[0] = ["'this", *declared], "&'this " + types[0][1:]
            output = re.sub(r"&(?!')", "&'this ", output).replace("'_", "'this")
        explicit = [name for name in self.generics(function["generics"])[1] if name[0] != "'"]
        stub = "Vec::new()" if "impl std::convert::AsRef" in output else "loop {}"
        body = f"{callee}{'::' * bool(explicit)}{angled(explicit)}({', '.join(names)})" if callee else stub
        body = f"unsafe {{ {body} }}" if callee and header["is_unsafe"] else body
        params = ", ".join(f"{name}: {type_}" for name, type_ in zip(names, types, strict=True))
        qualifiers = "const " * header["is_const"] + "unsafe " * header["is_unsafe"]
        return f"{qualifiers}fn {name}{angled(declared)}({params}){output}{where} {{ {body} }}"

    def impl(self, impl: Json, of: Json) -> Iterator[str]:
        if impl["blanket_impl"] and not self.is_ours(impl["trait"]) or impl["is_negative"]:
            return
        self.self_type = self.type(impl["blanket_impl"] or impl["for"])
        members = [self.item(id_) for id_ in impl["items"] if str(id_) in self.doc["index"]]
        if not impl["trait"]:
            for member in members:
                path = f"<{self.self_type}>::{member['name']}"
                if function := member["inner"].get("function"):
                    yield self.function("f", function, impl["generics"], callee=path)
                else:
                    declared, _, where = self.generics(impl["generics"])
                    type_ = self.type(member["inner"]["assoc_const"]["type"])
                    yield f"const fn f{angled(declared)}() -> {type_}{where} {{ {path} }}"
            return
        name = self.name_of(impl["trait"]["id"])
        if name and name.split("::")[-1] not in SKIPPED_TRAITS:
            types = [(member["name"], member["inner"].get("assoc_type")) for member in members]
            trait = self.path(impl["trait"], tuple(f"{name} = {self.type(it['type'])}" for name, it in types if it))
            try:
                # The impl of an auto trait leaves out the type's own bounds.
                declared, names, where = self.generics(impl["generics"], *[of["generics"]] * impl["is_synthetic"])
            except PrivateName:
                # Users cannot repeat a bound on a private trait, so main.rs checks such impls by example.
                return
            if re.search(r"&(?!')", trait):
                trait = "for<'any> " + re.sub(r"&(?!')", "&'any ", trait)
            check = f"trait Has{angled(declared)}: {trait}{where} {{}}"
            yield f"{check} impl{angled(declared)} Has{angled(names)} for {self.self_type}{where} {{}}"

    def is_ours(self, trait: Json) -> bool:
        return (self.name_of(trait["id"]) or "").startswith("vaddr")

    def fields(self, kind: Json | str) -> list[Json | None]:
        """None stands for private fields."""
        ((_, it),) = kind.items() if isinstance(kind, dict) else [(kind, [])]
        ids = it if isinstance(it, list) else it["fields"] + [None] * it["has_stripped_fields"]
        return [None if id_ is None else self.item(id_) for id_ in ids]

    def data(self, path: str, item: Json, data: Json) -> Iterator[str]:
        """Takes each field out of a struct or variant, and builds it again if users can."""
        declared, names, where = self.generics(data["generics"])
        self.self_type = path + angled(names)
        start = f"fn f{angled(declared)}(it: {self.self_type}){where}"
        variants = [self.item(id_) for id_ in data.get("variants", [])]
        forms = [(f"{path}::{one['name']}", one, one["inner"]["variant"]["kind"]) for one in variants]
        for name, form, kind in forms if "variants" in data else [(path, item, data["kind"])]:
            fields = self.fields(kind)
            bound = ", ".join(f"{field['name']}: ref f{field['name']}" for field in fields if field)
            uses = "".join(f" let _: *const {self.type(f['inner']['struct_field'])} = f{f['name']};" for f in fields if f)
            if None in fields or "non_exhaustive" in form["attrs"]:
                bound += ", .." if bound else ".."
            yield f"{start} {{ if let {name} {{ {bound} }} = it {{{uses} }} }}"
        if variants and "non_exhaustive" not in item["attrs"]:
            yield f"{start} {{ match it {{ {' | '.join(name + ' { .. }' for name, _, _ in forms)} => {{}} }} }}"

    def trait(self, path: str, trait: Json) -> Iterator[str]:
        """Calls each method. Unless the trait is sealed, implements it with all methods and with the fewest."""
        members = [self.item(id_) for id_ in trait["items"]]
        declared, names, where = self.generics(trait["generics"])
        full, self.self_type = path + angled(names), "This"
        for member in members:
            if function := member["inner"].get("function"):
                callee = f"<This as {full}>::{member['name']}"
                yield self.function("f", function, trait["generics"], callee=callee, this=full)
        if trait["is_dyn_compatible"] and all("function" in member["inner"] for member in members):
            yield f"fn f{angled(declared)}(_: &dyn {full}){where} {{}}"
        supertraits = [bound["trait_bound"]["trait"] for bound in trait["bounds"] if "trait_bound" in bound]
        if any(self.name_of(one["id"]) is None or self.is_ours(one) for one in supertraits):
            return
        self.self_type = "Self"
        derive = "#[derive(Clone, Copy, Debug)] struct S;"
        for has_all in (False, True):
            body = [
                self.function(member["name"], function)
                if (function := member["inner"].get("function"))
                else f"type {member['name']} = u8;"
                for member in members
                if has_all or not member["inner"].get("function", {}).get("has_body")
            ]
            yield f"{derive} {'unsafe ' * trait['is_unsafe']}impl{angled(declared)} {full} for S{where} {{ {' '.join(body)} }}"

    def uses(self) -> Iterator[str]:
        for path, id_ in self.exports:
            yield f"use {path} as _;"
            if str(id_) not in self.doc["index"] or self.name_of(id_) != path:
                continue
            item = self.item(id_)
            ((kind, it),) = item["inner"].items()
            match kind:
                case "function":
                    yield self.function("f", it, callee=path)
                case "constant":
                    yield f"const C: {self.type(it['type'])} = {path};"
                case "type_alias":
                    declared, names, _ = self.generics(it["generics"])
                    yield f"fn f{angled(declared)}(it: {path}{angled(names)}) -> {self.type(it['type'])} {{ it }}"
                case "struct" | "enum":
                    yield from self.data(path, item, it)
                case "trait":
                    yield from self.trait(path, it)
                case _ if kind != "module":
                    raise ValueError(f"{path} is a {kind}")
            for impl in it.get("impls", []) + it.get("implementations", []):
                yield from self.impl(self.item(impl)["inner"]["impl"], it)


def angled(items: list[str]) -> str:
    return f"<{', '.join(items)}>" if items else ""


def binder(bound: Json) -> str:
    return f"for{angled([param['name'] for param in bound['generic_params']])} " * bool(bound["generic_params"])


def rust_checks(folder: Path) -> Iterator[str]:
    yield f"//! {NOTICE}"
    public: dict[str, str] = {}
    for crate in CRATES:
        doc = json.loads((folder / f"{crate.replace('-', '_')}.json").read_text())
        for use in dict.fromkeys(Rust(doc, public).uses()):
            yield use if use.startswith("use ") else f"const _: () = {{ {use} }};"


def c_checks(header: str) -> Iterator[str]:
    yield f"// {NOTICE}\n#include <vaddr.h>\n"
    yield '#define SAME(a, b) _Static_assert((a) == (b), #a " is not " #b)'
    yield '#define TYPE(a, ...) _Static_assert(__builtin_types_compatible_p(__typeof__(a), __VA_ARGS__), #a " has changed")'
    yield "#define FIELD(s, f) SAME(offsetof(s, f), offsetof(struct old_##s, f)); TYPE(((s *)0)->f, __typeof__(((struct old_##s *)0)->f))\n"
    header = re.sub(r"//.*", "", header)
    yield from (f"SAME({name}, {value});" for name, value in re.findall(r"#define (\w+) (\S+)", header))
    code = " ".join(re.sub(r"(?s)#ifdef __cplusplus.*?#endif|#[^\n]*", "", header).split())
    for declaration in re.findall(r"\S(?:[^;{]|\{[^}]*\})*;", code):
        if struct := re.fullmatch(r"typedef struct (\w+) \{(.*)\} \w+;", declaration):
            name, body = struct.groups()
            yield f"struct old_{name} {{{body}}};\nSAME(sizeof({name}), sizeof(struct old_{name}));"
            fields = re.findall(r"(\w+)(?:\[\w+\])?;", body)
            yield " ".join(f"FIELD({name}, {field});" for field in fields if not field.startswith("reserved"))
        else:
            name = re.search(r"(\w+)\)?\(|(\w+);", declaration.replace("(*", " "))
            name = name[1] or name[2]
            type_ = re.sub(rf"(?<!struct )\b{name}\b", "", declaration.removeprefix("typedef ")[:-1], count=1)
            yield f"TYPE({name}, {type_.strip()});"


def main() -> None:
    here, target = Path(__file__).parent, Path(os.environ.get("CARGO_TARGET_DIR", "target"))
    flags = {"RUSTC_BOOTSTRAP": "1", "RUSTDOCFLAGS": "-Zunstable-options --output-format=json"}
    packages = [f"--package={crate}" for crate in CRATES]
    subprocess.run(["cargo", "doc", "--locked", "--no-deps", *packages], env=os.environ | flags, check=True)
    (here / "api.rs").write_text("\n".join(rust_checks(target / "doc")) + "\n")
    (here / "abi.c").write_text("\n".join(c_checks(Path("crates/capi/include/vaddr.h").read_text())) + "\n")


if __name__ == "__main__":
    main()
