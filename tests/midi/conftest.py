from tests.widgets.conftest import handle

__all__ = ["handle"]
