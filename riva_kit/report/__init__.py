"""The HTML report: a gallery and a viewer for the cells of a prediction file, and the analysis of its score.

`build` reads the inputs, `content` derives one table of cells from them, and `page` renders it. Every count, gallery,
marker and CSV row comes from that table. The JavaScript only displays it.
"""
