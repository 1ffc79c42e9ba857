"""An adapter shows that the public names are enough, so it uses no others."""

import ast
from pathlib import Path

import polysched as ps


def private_names(text):
    for node in ast.walk(ast.parse(text)):
        match node:
            case ast.ImportFrom(module=module) if module.startswith("polysched") and ".interop" not in module:
                yield module
            case ast.Import(names=names):
                yield from (one.name for one in names if one.name.startswith("polysched."))
            case ast.Attribute(value=ast.Name(id="ps"), attr=name) if name not in ps.__all__:
                yield name


def test_the_adapters_use_only_public_names():
    texts = [path.read_text("utf-8") for path in (Path(ps.__file__).parent / "interop").rglob("*.py")]
    assert any("ps.jit" in text for text in texts)
    assert [name for text in texts for name in private_names(text)] == []
    assert len(list(private_names("import polysched.auto\nfrom polysched.jit import Jitted\nps.runtime"))) == 3
