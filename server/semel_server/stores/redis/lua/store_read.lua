-- ARGV[3..] are ids.
return page(ARGV, 3)
