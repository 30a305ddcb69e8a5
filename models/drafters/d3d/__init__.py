"""D3D: a drafter that fills a block of tokens in one pass, from the text alone."""
