"""The fixtures of the dashboard's tests."""

import pytest

from tests.support.dashboard import checked_page, chromium
from tests.support.run_folders import write_story


@pytest.fixture(scope="session")
def story_folder(tmp_path_factory):
    """The output folder of `write_story`. No test changes it."""
    return write_story(tmp_path_factory.mktemp("runs") / "story").output.root


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with checked_page(browser) as opened:
        yield opened
