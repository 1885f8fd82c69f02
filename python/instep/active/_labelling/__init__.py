"""Labels from people: sheets, the page in a browser, and Label Studio."""
