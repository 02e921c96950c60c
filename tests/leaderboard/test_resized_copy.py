import warnings

import pytest
from PIL import Image

from torchstress.leaderboard.imagenet import warn_if_resized


def test_only_a_resized_copy_is_warned_of(tmp_path):
    files = [tmp_path / f"{index}.JPEG" for index in range(64)]
    for index, file in enumerate(files):
        Image.new("RGB", (16 + index, 16)).save(file)
    with pytest.warns(UserWarning, match="shorter side of 16"):
        warn_if_resized(files)
    Image.new("RGB", (20, 20)).save(files[7])
    with warnings.catch_warnings(action="error"):
        warn_if_resized(files)
