"""The data of each view of the page, as JSON values. Every function here blocks."""
