"""The secret by which workers that torchrun has started know each other's commands and checkpoints."""

import os
import secrets
from pathlib import Path

from filelock import FileLock

KEY_VARIABLE, KEY_FILE, MIN_LENGTH = "SB3_EXT_WORKER_KEY", "~/.sb3_ext/worker_key", 16
ADVICE = f"Copy {KEY_FILE} from the first machine to the others, or set {KEY_VARIABLE} to the same secret on all."


def users_key() -> bytes:
    """From the variable, or else from a file that only the user can read, and that is made at the first call."""
    key = os.fsencode(os.environ[KEY_VARIABLE]) if KEY_VARIABLE in os.environ else _stored_key()
    if len(key := key.strip()) < MIN_LENGTH:
        raise ValueError(f"The workers' key in {KEY_VARIABLE} or {KEY_FILE} must have at least {MIN_LENGTH} characters.")
    return key


def _stored_key() -> bytes:
    path = Path(KEY_FILE).expanduser()
    try:
        if not path.exists():
            path.parent.mkdir(0o700, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    (new := path.with_suffix(".new")).touch(0o600)
                    new.write_bytes(secrets.token_hex(32).encode())
                    new.replace(path)
        return path.read_bytes()
    except OSError as error:
        raise RuntimeError(f"The workers need a key: {error}. Set {KEY_VARIABLE} to the same secret for all.") from error
