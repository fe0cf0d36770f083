"""The process in which the handlers run. It is one apart because Django's settings are global."""

import logging
import multiprocessing
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from unittest import mock

import django
from django.conf import settings
from psycopg.conninfo import conninfo_to_dict

_comparison = None


def open_worker(address, url):
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (address, url))


def _start(address, url):
    global _comparison
    parts = conninfo_to_dict(url)
    database = {name.upper(): parts[name] for name in ("host", "port", "user")}
    database |= {"ENGINE": "django.db.backends.postgresql", "NAME": parts["dbname"]}
    settings.configure(
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=None,
        DATABASES={"default": database | {"CONN_MAX_AGE": None}},
        REST_FRAMEWORK={"UNAUTHENTICATED_USER": None, "DEFAULT_AUTHENTICATION_CLASSES": []},
    )
    django.setup()
    logging.disable()  # Most handlers are meant to fail.
    warnings.simplefilter("ignore")
    from tests.differential.compare import Comparison

    _comparison = Comparison(address, url)


def faults(handlers, part="", patch=None):
    """What goes wrong on each stack that has `part` in its name.

    A handler is a seed, or its steps and status. `patch` is a name in Semel, and its stand-in.
    """
    from tests.differential.handlers import Handler

    made = [Handler.of(each) if isinstance(each, int) else Handler(*each) for each in handlers]
    with mock.patch(*patch) if patch else nullcontext():
        return {
            name: [f"{fault}. {handler}" for handler, fault in _comparison.faults(name, made)]
            for name in _comparison.stacks
            if part in name
        }
