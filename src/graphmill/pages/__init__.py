"""What the HTML reports share: the page, its blocks, and charts as SVG."""
