from rayscribe.cli import app

app()
