"""A durable echo on DBOS, at its fastest: the request's own thread runs the workflow."""

import os

import sqlalchemy
from dbos import DBOS
from fastapi import FastAPI
from pydantic import BaseModel

database = os.environ["DATABASE_URL"]
DBOS(
    config={
        "name": "echo",
        "system_database_url": database,
        "executor_id": os.environ["PORT"],
        "db_engine_kwargs": {"pool_pre_ping": False},
        "enable_otlp": False,
        "log_level": "WARNING",
    }
)
pool = sqlalchemy.create_engine(
    database.replace("postgresql:", "postgresql+psycopg:"),
    isolation_level="AUTOCOMMIT",
    pool_size=20,
    max_overflow=0,
)
app = FastAPI()


class Said(BaseModel):
    text: str


def execute(statement: str, *values: object) -> None:
    with pool.connect() as connection:
        connection.exec_driver_sql(statement, values)


@DBOS.step()
def ask_model(text: str) -> str:
    return f"echo: {text}"


@DBOS.step()
def remember(session: str, text: str, reply: str) -> None:
    """A repeat changes nothing, which spares it a transaction of DBOS's own."""
    key = session, DBOS.workflow_id
    execute(
        "INSERT INTO messages VALUES (%s, %s, 'user', %s), (%s, %s, 'assistant', %s)"
        " ON CONFLICT DO NOTHING",
        *(*key, text, *key, reply),
    )


@DBOS.workflow()
def answer(session: str, text: str) -> str:
    remember(session, text, reply := ask_model(text))
    return reply


@app.post("/sessions/{session}/turns")
def take_turn(session: str, said: Said) -> Said:
    return Said(text=answer(session, said.text))


execute(
    "CREATE TABLE IF NOT EXISTS messages"
    " (session text, turn text, role text, body text, PRIMARY KEY (session, turn, role))"
)
DBOS.launch()
