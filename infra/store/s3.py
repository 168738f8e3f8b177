"""A store in S3 or any compatible server. Endpoint and credentials come from boto3's usual environment."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error, S3UploadFailedError
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

from infra.processes.children import redact
from infra.store.base import ConflictError
from mcts_core.errors import StoreError, UserError

_PASSING = ("RequestTimeout", "SlowDown", "BadDigest", "IncompleteBody", "OperationAborted", "NoSuchUpload")
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict")


class S3Store:
    def __init__(self, address: str) -> None:
        self.address = address.rstrip("/")
        self.bucket, _, prefix = self.address.removeprefix("s3://").partition("/")
        if "@" in self.bucket:
            raise UserError("an S3 address must not hold credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
        self.prefix = prefix and prefix + "/"
        config = Config(connect_timeout=10, read_timeout=120, max_pool_connections=32, retries={"mode": "standard"})
        self.client = boto3.session.Session().client("s3", config=config)

    @contextmanager
    def _call(self, key: str) -> Iterator[dict[str, Any]]:
        """Yields the key's address as arguments, and turns boto3's errors into ours."""
        try:
            yield {"Bucket": self.bucket, "Key": self.prefix + key}
        except ClientError as error:
            raise self._explain(key, error) from None
        except S3UploadFailedError as error:  # boto3 wraps the server's reply to an upload
            if isinstance(error.__context__, ClientError):
                raise self._explain(key, error.__context__) from None
            raise StoreError(f"S3 failed on {self.address}/{key}: {error}") from None
        except NoCredentialsError:
            raise UserError("S3 needs credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY") from None
        except ParamValidationError:
            raise UserError(f"{self.address} is not a valid S3 address") from None
        except (BotoCoreError, Boto3Error) as error:
            raise StoreError(f"cannot reach {self.address}: {error}") from None

    def _explain(self, key: str, error: ClientError) -> Exception:
        said, status = (
            error.response.get("Error", {}),
            error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500),
        )
        code, cause = said.get("Code"), redact(f"{said.get('Code')}: {said.get('Message')}")
        if code in ("NoSuchKey", "404"):
            return FileNotFoundError(f"{self.address}/{key}")
        if code in _CONFLICTS:
            return ConflictError(f"{self.address}/{key} was changed by another process")
        if code in _PASSING or status in (408, 429) or (status >= 500 and status != 501):
            return StoreError(f"S3 failed on {self.address}/{key} ({cause})")
        return UserError(f"S3 refused {self.address}/{key} ({cause}); check the bucket and the AWS_* variables")

    def read(self, key: str) -> bytes:
        return self.read_versioned(key)[0]

    def read_versioned(self, key: str) -> tuple[bytes, str]:
        with self._call(key) as place:
            reply = self.client.get_object(**place)
            return reply["Body"].read(), reply["ETag"]

    def write(self, key: str, content: bytes) -> None:
        with self._call(key) as place:
            self.client.put_object(**place, Body=content)

    def swap(self, key: str, content: bytes, version: str | None) -> str:
        condition = {"IfNoneMatch": "*"} if version is None else {"IfMatch": version}
        try:
            with self._call(key) as place:
                return str(self.client.put_object(**place, **condition, Body=content)["ETag"])
        except ConflictError:
            # boto3 repeats a request whose reply was lost, and the repeat then collides with our own write.
            try:
                stored, current = self.read_versioned(key)
            except FileNotFoundError:
                raise ConflictError(f"{self.address}/{key} is being changed by another process") from None
            if stored != content:
                raise
            return current

    def upload(self, key: str, file: Path) -> None:
        # Named, or a multipart upload does not announce the checksums that its parts then carry.
        wanted = self.client.meta.config.request_checksum_calculation == "when_supported"
        with self._call(key) as place:
            self.client.upload_file(str(file), **place, ExtraArgs={"ChecksumAlgorithm": "CRC32"} if wanted else {})

    def download(self, key: str, file: Path) -> None:
        with self._call(key) as place:
            self.client.download_file(**place, Filename=str(file))

    def keys(self, prefix: str) -> Iterator[str]:
        """Without hidden files, and the empty keys that stand for folders in a console."""
        return (key for key in self._all_keys(prefix) if (name := key.rpartition("/")[2]) and not name.startswith("."))

    def versions(self, start: str) -> dict[str, tuple[str, int]]:
        """The ETag and the size of each object whose key begins with `start`."""
        return {key: (entry["ETag"], entry["Size"]) for key, entry in self._entries(start)}

    def _all_keys(self, prefix: str) -> Iterator[str]:
        return (key for key, _ in self._entries(prefix and prefix + "/"))

    def _entries(self, start: str) -> Iterator[tuple[str, dict[str, Any]]]:
        with self._call(start) as place:
            for page in self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=place["Key"]):
                yield from ((entry["Key"].removeprefix(self.prefix), entry) for entry in page.get("Contents", ()))

    def delete(self, prefix: str) -> None:
        doomed = iter(list(self._all_keys(prefix)))
        while batch := [{"Key": self.prefix + key} for key in islice(doomed, 1000)]:
            with self._call(prefix):
                reply = self.client.delete_objects(Bucket=self.bucket, Delete={"Objects": batch, "Quiet": True})
                for said in reply.get("Errors", ()):  # the reply's status is 200 all the same
                    status = 500 if said.get("Code") in ("InternalError", "ServiceUnavailable") else 403
                    raise ClientError({"Error": said, "ResponseMetadata": {"HTTPStatusCode": status}}, "DeleteObjects")

    def remove(self, key: str) -> None:
        with self._call(key) as place:
            self.client.delete_object(**place)

    def local(self, key: str) -> None:
        return None
