"""The experiments of Hsieh, Dhillon, Ravikumar and Banerjee (NIPS 2012), on data that is not theirs."""
