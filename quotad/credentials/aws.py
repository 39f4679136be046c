"""AWS STS: one role session, denied by an inline policy on its role.

Each policy's name has the time by which every session in it has expired, and a mark of the process that
wrote it. So no two nodes ever write one policy, and any of them may delete one whose time has passed.
"""

import asyncio
import importlib
import json
import math
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any

# An extra, which `prepare` loads.
lazy import boto3
lazy from botocore.config import Config
lazy from botocore.exceptions import BotoCoreError, ClientError

from quotad.core.credentials import Credential
from quotad.credentials.issuer import Issuer, Kept, Outcome
from quotad.errors import BadInput, Refused
from quotad.outbound.http import WebAddress
from quotad.outbound.retrying import Rejected, Unavailable
from quotad.policy.base import OneOrMany

_ARN = re.compile(r"arn:aws[\w-]*:sts::(\d{12}):assumed-role/([\w+=,.@-]{1,64})/([\w+=,.@-]{2,64})", re.ASCII)
_POLICY_NAME = re.compile(r"quotad-until-(\d+)-[0-9a-f]+")
_HOUR = 3600
# AWS's longest, since a role's own maximum may have been lowered after the session began.
_LONGEST_SESSION = 12 * _HOUR
_PASSING = {"Throttling", "ServiceFailure", "ConcurrentModification", "LimitExceeded", "RequestLimitExceeded"}

_writer = secrets.token_hex(4)
# By role and policy name. IAM's reads may lag its writes, so what was written is remembered, not read.
_denied: defaultdict[tuple[str, str], set[str]] = defaultdict(set)


class Aws(Issuer):
    types = ("role_session",)
    roles: Annotated[tuple[str, ...], OneOrMany]
    url: WebAddress | None = None

    def prepare(self) -> None:
        try:
            importlib.import_module("boto3")
        except ImportError:
            raise Refused("an `aws` issuer needs the aws extra: pip install '.[aws]'") from None

    @cached_property
    def _iam(self) -> Any:
        config = Config(connect_timeout=self.timeout, read_timeout=self.timeout, retries={"total_max_attempts": 1})
        verify = str(self.ca_file) if self.ca_file else None
        session = boto3.Session()
        # IAM is global, but its requests are signed for a region.
        return session.client(
            "iam", session.region_name or "us-east-1", endpoint_url=self.url, verify=verify, config=config
        )

    @cached_property
    def _one_at_a_time(self) -> asyncio.Lock:
        return asyncio.Lock()

    async def _call[Result](self, work: Callable[..., Result], *arguments: str) -> Result:
        def sorting_failures() -> Result:
            try:
                return work(*arguments)
            except ClientError as error:
                code, status = error.response["Error"]["Code"], error.response["ResponseMetadata"]["HTTPStatusCode"]
                raise (Unavailable if code in _PASSING or status >= 500 else Rejected)(f"IAM: {code}") from None
            except BotoCoreError as error:
                raise Unavailable(f"IAM: {type(error).__name__}") from None

        async with self._one_at_a_time:
            return await asyncio.to_thread(sorting_failures)

    def _user_id(self, arn: str) -> tuple[str, str]:
        """The role's name, and `aws:userid` of the session."""
        found = _ARN.fullmatch(arn)
        if not found or found[2] not in self.roles:
            raise BadInput(
                "give the AssumedRoleUser.Arn (arn:aws:sts::ACCOUNT:assumed-role/ROLE/SESSION) "
                f"of a session of {' or '.join(self.roles)}"
            )
        role = self._iam.get_role(RoleName=found[2])["Role"]
        if role["Arn"].split(":")[4] != found[1]:
            raise BadInput(f"the issuer's {found[2]} is in another account than {found[1]}")
        return found[2], f"{role['RoleId']}:{found[3]}"

    def _deny(self, arn: str) -> None:
        try:
            role, user_id = self._user_id(arn)
        except BadInput:
            raise Rejected("the role is no longer among the issuer's roles") from None
        self._prune(role)
        name = f"quotad-until-{math.ceil((time.time() + _LONGEST_SESSION) / _HOUR) * _HOUR}-{_writer}"
        user_ids = sorted(_denied[role, name] | {user_id})
        statement = {"Effect": "Deny", "Action": "*", "Resource": "*"}
        condition = {"Condition": {"StringEquals": {"aws:userid": user_ids}}}
        document = json.dumps({"Version": "2012-10-17", "Statement": [statement | condition]})
        self._iam.put_role_policy(RoleName=role, PolicyName=name, PolicyDocument=document)
        _denied[role, name].add(user_id)

    def _prune(self, role: str) -> None:
        """A role's inline policies share 10,240 characters."""
        for page in self._iam.get_paginator("list_role_policies").paginate(RoleName=role):
            for name in page["PolicyNames"]:
                if (found := _POLICY_NAME.fullmatch(name)) and int(found[1]) < time.time():
                    _denied.pop((role, name), None)
                    try:
                        self._iam.delete_role_policy(RoleName=role, PolicyName=name)
                    except self._iam.exceptions.NoSuchEntityException:
                        continue

    async def admit(self, kind: str, value: str) -> Kept:
        await self._call(self._user_id, value)
        return Kept(value)

    async def revoke(self, credential: Credential, token: str) -> Outcome:
        await self._call(self._deny, credential.reference)
        return Outcome("unconfirmed", "denied in IAM, which can take minutes to reach every service")
