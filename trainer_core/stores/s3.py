"""What obstore lacks for S3, from boto3: AWS's own search for credentials, large copies, and unfinished uploads."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any

from trainer_core.errors import UserError

LARGEST_PLAIN_COPY = 5 * 10**9


@cache
def session() -> tuple[Any, Any]:
    """Returns a botocore session and its S3 client."""
    import boto3
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

    config = Config(connect_timeout=5, retries={"mode": "standard", "max_attempts": 5})
    try:
        made = boto3.Session()
        return made._session, made.client("s3", config=config)
    except (BotoCoreError, ValueError) as error:
        raise UserError(f"cannot use S3: {error}; check the AWS_ variables and your AWS profile") from None


def settings(bucket: str, options: dict[str, Any]) -> dict[str, Any]:
    """Returns obstore's settings for a bucket, and adds to its HTTP `options`."""
    found, client = session()
    if bundle := found.get_config_variable("ca_bundle"):
        options["root_certificate"] = Path(bundle).read_bytes()

    def credentials() -> dict[str, Any]:
        if (known := found.get_credentials()) is None:
            raise LookupError("none were found in the environment, a profile or the machine's role")
        key, secret, token = known.get_frozen_credentials()[:3]
        # obstore asks again five minutes before this time, and botocore renews them ten minutes before their end.
        expiry = datetime.now(UTC) + timedelta(minutes=9)
        return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expiry}

    place = {"endpoint": client.meta.endpoint_url, "region": client.meta.region_name}
    if place["endpoint"].endswith(".amazonaws.com") and (region := _region_of(bucket, client)):
        place = {"endpoint": f"https://s3.{region}.amazonaws.com", "region": region}
    return {"credential_provider": credentials, "disable_bulk_delete": True, **place}


def _region_of(bucket: str, client: Any) -> str | None:
    """Returns the bucket's region if it is not the client's. obstore does not follow S3's redirections."""
    from botocore.exceptions import BotoCoreError

    with suppress(BotoCoreError):  # the request that follows reports the fault
        try:
            reply = client.head_bucket(Bucket=bucket)
        except client.exceptions.ClientError as error:  # a refusal names the region too
            reply = error.response
        region: str | None = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
        return None if region == client.meta.region_name else region
    return None


def copy_in_parts(bucket: str, source: str, target: str) -> None:
    from boto3.s3.transfer import TransferConfig

    config = TransferConfig(multipart_chunksize=LARGEST_PLAIN_COPY // 10)
    session()[1].copy({"Bucket": bucket, "Key": source}, bucket, target, Config=config)


def abort_uploads(bucket: str, prefix: str) -> None:
    client = session()[1]
    for page in client.get_paginator("list_multipart_uploads").paginate(Bucket=bucket, Prefix=prefix):
        for upload in page.get("Uploads", ()):
            client.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])
