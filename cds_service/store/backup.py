"""Consistent backups of a database that is in use."""

import os
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, urlencode

from cds_service.store import engines
from cds_service.store.sqlite_file import SqliteFile
from immune_cds_core.errors import SetupError


def back_up_database(database_url: str, output_path: Path) -> None:
    """Copy the database at `database_url` to `output_path`, without migrating it first."""
    url = engines.parse_database_url(database_url)
    if file := SqliteFile.from_url(url):
        file.open(create=False)
        try:
            with (
                closing(sqlite3.connect(file.path)) as source,
                closing(sqlite3.connect(output_path)) as target,
            ):
                source.backup(target)
        except sqlite3.Error as error:
            raise SetupError(f"The database could not be copied: {error}.") from error
        return
    # Other users can read a command line, so the password is passed in the environment.
    password = url.password or url.normalized_query.get("password", [""])[0]
    public_url = url._replace(drivername="postgresql", password=None).difference_update_query(["password"])
    # libpq does not read "+" as a space.
    query_string = urlencode(public_url.query, doseq=True, quote_via=quote)
    connection_uri = f"{public_url.set(query={}).render_as_string()}?{query_string}"
    command = [
        "pg_dump",
        "--format=custom",
        "--no-password",
        f"--file={output_path}",
        f"--dbname={connection_uri}",
    ]
    environment = os.environ | ({"PGPASSWORD": password} if password else {})
    try:
        process = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    except FileNotFoundError as error:
        raise SetupError("A backup of PostgreSQL needs its program pg_dump on the PATH.") from error
    if process.returncode:
        raise SetupError(f"The database could not be copied: {process.stderr.strip()}")
