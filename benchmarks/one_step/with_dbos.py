import sys

from dbos import DBOS


@DBOS.step()
def step(count: int) -> int:
    return count + 1


@DBOS.workflow()
def program(count: int) -> int:
    return step(count)


url = f"sqlite:///{sys.argv[1]}"
DBOS(config={"name": "one", "system_database_url": url, "enable_otlp": False, "log_level": "ERROR"})
DBOS.launch()
assert program(0) == 1
DBOS.destroy()
