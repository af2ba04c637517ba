"""`rewardstream dashboard`: a read-only page on one run or several, and their metrics for Prometheus.

stored/   reads the files of an output folder
index/    keeps a copy of the samples' columns and text that can be queried
views/    has the query behind each view of the page
static/   is the page
"""
