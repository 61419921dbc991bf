"""Builds the API reference with pdoc: `build_reference.py FOLDER`."""

import sys
from pathlib import Path

import pdoc

import tf_labelguard as lg

for module in (lg, lg.migrations):  # Their names load on first use, and pdoc sees only loaded ones.
    vars(module).update({name: getattr(module, name) for name in module.__all__})
pdoc.render.configure(docformat="google", show_source=False)
pdoc.pdoc(
    "tf_labelguard", "tf_labelguard.tabular", "tf_labelguard.keras2", output_directory=Path(sys.argv[1])
)
