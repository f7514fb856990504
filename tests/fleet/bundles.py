"""Bundles that go wrong in known ways."""

from tests import models


def wrong_bundle(folder, *, extra=""):
    """Its variant triples where its reference doubles, so it builds and fails every proof."""
    models.affine(folder / "reference.onnx", 2)
    models.affine(folder / "wrong.onnx", 3)
    (folder / "bundle.toml").write_text(
        f'[proof]\nreference = "reference.onnx"\n\n[[variant]]\nname = "wrong"\nmodel = "wrong.onnx"\n{extra}'
    )
    return folder


def bundle_with(folder, model, *, top="", proof=""):
    (folder / "bundle.toml").write_text(f'{top}\n[proof]\n{proof}\n\n[[variant]]\nmodel = "{model.name}"\n')
    return folder
