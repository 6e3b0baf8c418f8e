# Run glassoFast as a benchmark subprocess, following the protocol in serve.py.
library(glassoFast)
arguments <- commandArgs(trailingOnly = TRUE)
directory <- arguments[1]
size <- as.integer(arguments[2])
covariance <- readBin(file.path(directory, "covariance"), "double", size^2)
dim(covariance) <- c(size, size)
weights <- matrix(as.numeric(arguments[3]), size, size)
weights[cbind(1:size, 1:size)] <- 0
requests <- file("stdin", "r")
cat("ready\n")
while (length(line <- readLines(requests, 1))) {
  fit <- NULL
  if (size > 1000) invisible(gc())
  start_time <- Sys.time()
  fit <- glassoFast(covariance, weights, thr = as.numeric(line))
  seconds <- as.numeric(Sys.time() - start_time, units = "secs")
  flat_indices <- which(fit$wi != 0)
  writeBin(c(flat_indices - 1, fit$wi[flat_indices]), file.path(directory, "precision"))
  cat("done", seconds, "\n")
}
