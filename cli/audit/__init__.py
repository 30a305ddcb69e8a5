"""check a receipt, or test whether a provider serves the model that it names"""
