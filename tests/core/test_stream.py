import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats

from tf_labelguard import _core

KEY = list(range(10))
AES = {"isa": "avx2", "aes": True}
needs_aes = pytest.mark.skipif(not _core.supports_aes(), reason="needs a processor with VAES")


def block(key, counter_and_nonce, rounds):
    words = [np.frombuffer(part, "<u4").tolist() for part in (key, counter_and_nonce)]
    return np.array(_core.chacha_block(*words, rounds), "<u4").tobytes()


def test_chacha20_vector_of_rfc_8439():
    out = block(bytes(range(32)), bytes.fromhex("01000000 00000009 0000004a 00000000"), 20)
    assert out == bytes.fromhex(
        "10f1e7e4d13b5915500fdd1fa32071c4c7d1f4c733c068030422aa9ac3d46c4e"
        "d2826446079faa0914c2d705d98b02a2b5129cd1de164eb9cbd083e8a2503c4e"
    )


def test_chacha8_vector_of_strombergson():
    assert block(bytes(32), bytes(16), 8) == bytes.fromhex(
        "3e00ef2f895f40d67f5bb8e81f09a5a12c840ec3ce9a7f3b181be188ef711a1e"
        "984ce172b9216f419f445367456d5619314a42a3da86b001387bfdb80e0cfe42"
    )


def test_chacha20_equals_openssl():
    rng = np.random.default_rng(0)
    for _ in range(20):
        key, nonce = rng.bytes(32), rng.bytes(16)
        assert block(key, nonce, 20) == Cipher(algorithms.ChaCha20(key, nonce), None).encryptor().update(
            bytes(64)
        )


def box_muller(words):
    radius = np.sqrt(-2 * np.log(((words[0::2] >> 1) + 0.5) / 2**31))
    angle = words[1::2] * (2 * np.pi / 2**32)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).ravel()


def test_normals_are_box_muller_on_chacha8():
    words = np.array([_core.chacha_block(KEY[:8], [j, 0, *KEY[8:]], 8) for j in range(16)], np.uint32).T
    np.testing.assert_allclose(_core.normals(256, key=KEY), box_muller(words), atol=1e-5)


@needs_aes
def test_with_avx2_they_are_box_muller_on_openssls_aes():
    key = np.random.default_rng(0).integers(2**32, size=10, dtype=np.uint32)
    counters = np.array([[n, 0, *key[8:]] for n in range(5 * 64)], "<u4")
    encrypted = Cipher(algorithms.AES(key[:4].tobytes()), modes.ECB()).encryptor().update(counters.tobytes())
    expected = box_muller(np.frombuffer(encrypted, "<u4").reshape(-1, 16))
    np.testing.assert_allclose(_core.normals(5 * 256, key=key.tolist(), **AES), expected, atol=1e-5)


@pytest.mark.parametrize("isa", _core.supported_isas())
def test_each_instruction_set_equals_the_scalar_twin(isa):
    scalar = _core.normals(1_000_003, key=KEY, isa="scalar")
    np.testing.assert_allclose(_core.normals(1_000_003, key=KEY, isa=isa), scalar, atol=5e-6)


@pytest.mark.parametrize("cipher", [{}, pytest.param(AES, marks=needs_aes)], ids=["chacha", "aes"])
def test_gaussian_into_the_tails(cipher):
    z = _core.normals(50_000_000, key=KEY, **cipher)
    assert stats.kstest(z[:1_000_000], "norm").pvalue > 1e-3
    for sigmas in (2, 3, 4, 5):
        expected = len(z) * stats.norm.sf(sigmas)
        for side in (z > sigmas, z < -sigmas):
            assert abs(side.sum() - expected) < 4 * np.sqrt(expected)
    for lag in (1, 8, 16, 32, 128, 256):
        for power in (1, 2):
            assert abs(np.corrcoef(z[:2_000_000] ** power, z[lag : 2_000_000 + lag] ** power)[0, 1]) < 0.003


def test_unkeyed_draws_differ():
    assert not np.array_equal(_core.normals(16), _core.normals(16))


def test_unknown_instruction_set_is_refused(monkeypatch):
    monkeypatch.setenv("LABELGUARD_ISA", "mmx")
    with pytest.raises(ValueError, match="LABELGUARD_ISA"):
        _core.normals(1)
