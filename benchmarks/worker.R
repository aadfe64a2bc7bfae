# The R end of a Session. It offers the functions of worker.py; exchange.py describes the files.
suppressPackageStartupMessages(library(mice))

versions <- function() list(R = format(getRversion()), mice = format(packageVersion("mice")))

numbers <- function(table) {
  unlist(lapply(table, function(x) as.numeric(x) - is.factor(x)), use.names = FALSE)
}

read_table <- function(path) {
  columns <- jsonlite::read_json(paste0(path, ".json"))
  values <- matrix(readBin(path, "double", file.size(path) / 8), ncol = length(columns))
  values[is.nan(values)] <- NA
  table <- lapply(seq_along(columns), function(j) {
    levels <- unlist(columns[[j]]$levels)
    if (is.null(levels)) values[, j] else factor(levels[values[, j] + 1], levels, ordered = columns[[j]]$ordered)
  })
  as.data.frame(setNames(table, names(columns)))
}

write_table <- function(table, path) {
  columns <- lapply(table, function(x) list(levels = as.list(levels(x)), ordered = is.ordered(x)))
  jsonlite::write_json(columns, paste0(path, ".json"), auto_unbox = TRUE)
  writeBin(numbers(table), path)
}

prepare <- identity

impute <- function(data, ...) suppressWarnings(mice(data, printFlag = FALSE, ...))

# Proportional odds fitted to the observed rows alone, to show what mice's added rows do.
mice.impute.plain.polr <- function(y, ry, x, wy, ...) {
  x <- scale(x)
  fit <- MASS::polr(y[ry] ~ x[ry, ], start = c(rep(0, ncol(x)), seq_len(nlevels(y) - 1) - nlevels(y) / 2))
  below <- plogis(outer(-drop(x[wy, , drop = FALSE] %*% coef(fit)), fit$zeta, "+"))
  levels(y)[1 + rowSums(runif(sum(wy)) > below)]
}

write_cells <- function(result, data, path) {
  writeBin(unlist(lapply(complete(result, "all"), function(d) numbers(d)[is.na(data)]), use.names = FALSE), path)
}

local({
  input <- file("stdin", "r")
  while (length(line <- readLines(input, 1))) {
    request <- jsonlite::parse_json(line)
    code <- parse(text = request$code)
    start <- Sys.time()
    value <- eval(code, globalenv())
    end <- Sys.time()
    reply <- if (request$kind == "value") value else as.numeric(end - start, units = "secs")
    cat("\n@reply", jsonlite::toJSON(reply, auto_unbox = TRUE, digits = NA), "\n")
    flush(stdout())
  }
})
