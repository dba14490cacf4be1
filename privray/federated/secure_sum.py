"""A sum of vectors that shows no single one (Bonawitz et al. 2017), against a coordinator that follows the protocol.

Each silo adds a mask of its own, and one for each peer that the peer subtracts. It deals out shares of the
secrets behind both kinds. For each silo, `threshold` survivors then give away one secret or the other, never
both: the first if its vector came, and the second if it did not.
"""

import secrets
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

from privray.runtime.errors import PrivRayError

Vector = NDArray[np.uint32]
# Each silo's two public keys: for sealing shares, and for agreeing on masks.
Keys = dict[str, list[str]]

# Values are fixed-point numbers modulo 2³². Weights add up to 1, so a sum stays within the limit: half the range.
STEP, LIMIT = 2.0**-24, 64
_PRIME, SHARE_BYTES = 2**521 - 1, 66


def quantize(update: NDArray[np.floating], weight: float) -> Vector:
    bounded = np.nan_to_num(update.astype(np.float64)).clip(-LIMIT, LIMIT)
    return np.rint(bounded * weight / STEP).astype(np.int32).view(np.uint32)


def dequantize(total: Vector) -> NDArray[np.float64]:
    return np.multiply(total.view(np.int32), STEP, dtype=np.float64)


def split(secret: bytes, places: list[int], threshold: int) -> list[bytes]:
    """Shamir's sharing. Places count from 1."""
    coefficients = [int.from_bytes(secret), *(secrets.randbelow(_PRIME) for _ in range(threshold - 1))]
    return [(sum(c * x**n for n, c in enumerate(coefficients)) % _PRIME).to_bytes(SHARE_BYTES) for x in places]


def join(shares: dict[int, bytes]) -> bytes:
    secret = 0
    for x, share in shares.items():
        term = int.from_bytes(share)
        for other in shares.keys() - {x}:
            term = term * other * pow(other - x, -1, _PRIME) % _PRIME
        secret = (secret + term) % _PRIME
    # Too few shares, or a wrong one, give a random number, which is all but never this small.
    if secret >> 256:
        raise PrivRayError("the shares do not fit together")
    return secret.to_bytes(32)


def _agree(private: bytes, public: str) -> bytes:
    shared = X25519PrivateKey.from_private_bytes(private).exchange(
        X25519PublicKey.from_public_bytes(bytes.fromhex(public))
    )
    return HKDF(hashes.SHA256(), 32, None, b"privray secure sum").derive(shared)


def _mask(seed: bytes, size: int) -> Vector:
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(stream.update(bytes(4 * size)), "<u4")


def _pair_mask(private: bytes, name: str, peer: str, keys: Keys, size: int) -> Vector:
    mask = _mask(_agree(private, keys[peer][1]), size)
    return mask if name < peer else -mask


def _secret() -> str:
    return secrets.token_hex(32)


@dataclass
class Masker:
    """A silo's part in one round. Its fields are JSON, and are stored before anything that rests on them is sent."""

    name: str
    threshold: int
    sealing_key: str = field(default_factory=_secret, repr=False)
    mask_key: str = field(default_factory=_secret, repr=False)
    own_seed: str = field(default_factory=_secret, repr=False)
    keys: Keys = field(default_factory=dict)
    dealt: dict[str, str] = field(default_factory=dict)
    received: dict[str, str] = field(default_factory=dict)
    survivors: list[str] = field(default_factory=list)

    def public_keys(self) -> list[str]:
        own = (X25519PrivateKey.from_private_bytes(bytes.fromhex(key)) for key in (self.sealing_key, self.mask_key))
        return [key.public_key().public_bytes_raw().hex() for key in own]

    def deal(self, keys: Keys) -> dict[str, str]:
        """Shares of both secrets, sealed for each silo, this one too."""
        self._settle("keys", keys)
        if keys[self.name] != self.public_keys():
            raise PrivRayError("the coordinator has other keys for this silo; does it run twice?")
        if not self.dealt:
            places = list(range(1, len(keys) + 1))
            shares = (split(bytes.fromhex(secret), places, self.threshold) for secret in (self.own_seed, self.mask_key))
            for peer, own, pair in zip(sorted(keys), *shares, strict=True):
                self.dealt[peer] = (
                    self._box(peer).encrypt(bytes(12), own + pair, repr((self.name, peer)).encode()).hex()
                )
        return self.dealt

    def mask(self, vector: Vector, received: dict[str, str]) -> Vector:
        self._settle("received", received, within=self.keys)
        masked = vector + _mask(bytes.fromhex(self.own_seed), len(vector))
        for peer in received.keys() - {self.name}:
            masked += _pair_mask(bytes.fromhex(self.mask_key), self.name, peer, self.keys, len(vector))
        return masked

    def reveal(self, survivors: list[str]) -> dict[str, str]:
        self._settle("survivors", survivors, within=self.received)
        revealed = {}
        for peer, sealed in self.received.items():
            try:
                shares = self._box(peer).decrypt(bytes(12), bytes.fromhex(sealed), repr((peer, self.name)).encode())
            except InvalidTag:
                raise PrivRayError(f"the shares from silo {peer} were changed on their way") from None
            revealed[peer] = (shares[:SHARE_BYTES] if peer in survivors else shares[SHARE_BYTES:]).hex()
        return revealed

    def _settle(self, name: str, group: Any, within: Any = None) -> None:
        """Answer each question for one group only, since answers for two groups could be subtracted."""
        if len(set(group)) < self.threshold or self.name not in group or not set(group) <= set(within or group):
            raise PrivRayError(f"the coordinator asked for an answer without {self.threshold} silos taking part")
        if getattr(self, name) and getattr(self, name) != group:
            raise PrivRayError("the coordinator changed its account of who took part in this round")
        setattr(self, name, group)

    def _box(self, peer: str) -> AESGCMSIV:
        # A key lasts one round, and this mode stays safe when both directions use one nonce.
        return AESGCMSIV(_agree(bytes.fromhex(self.sealing_key), self.keys[peer][0]))


def unmask(total: Vector, keys: Keys, survivors: list[str], revealed: dict[str, dict[str, str]]) -> Vector:
    """Recover the sum from the survivors' masked vectors, and from what enough of them revealed."""
    places, total = {name: place for place, name in enumerate(sorted(keys), start=1)}, total.copy()
    for owner in next(iter(revealed.values())):
        secret = join({places[name]: bytes.fromhex(shares[owner]) for name, shares in revealed.items()})
        if owner in survivors:
            total -= _mask(secret, len(total))
        else:
            for peer in survivors:
                total += _pair_mask(secret, owner, peer, keys, len(total))
    return total
