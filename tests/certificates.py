"""The example's certificates, for tests."""

import runpy

from support import TESTS

make_certificates = runpy.run_path(str(TESTS.parent / "examples" / "certificates.py"))["make_certificates"]
