import pytest

from tests.deploy.image import Image


@pytest.fixture(scope="session")
def image():
    return Image()
