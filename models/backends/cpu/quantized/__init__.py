"""Matrix products over quantised weights. docs/quantization.md defines their arithmetic, bit for bit."""
