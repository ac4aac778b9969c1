"""The service behind `nextloc-min track`: one JSON reply for each request line."""
