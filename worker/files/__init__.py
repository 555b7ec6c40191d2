"""Files of tickets, as people save them: JSON Lines, JSON, CSV, TSV, xlsx and mail."""

from worker.files.tickets import TicketFile, read_records

__all__ = ["TicketFile", "read_records"]
