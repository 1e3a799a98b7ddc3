from datetime import timedelta
from unittest import mock

import pytest

from emberbox_node.bucket.client import BucketError
from emberbox_operator.bucket.images import Images


def test_a_mark_that_the_bucket_has_refused_is_written_at_the_next_try_and_only_then():
    bucket = mock.Mock(**{"put.side_effect": [BucketError("down"), None]})
    images = Images(bucket, keyring=None, grace=timedelta(days=1))
    images.note_damage("team", "a" * 32)
    with pytest.raises(BucketError):
        images.write_damage()
    images.write_damage()
    images.write_damage()
    assert [each.args[0] for each in bucket.put.call_args_list] == [f"v1/team/damaged/{'a' * 32}"] * 2
