-- ARGV[3] is the expected incarnation, or empty. ARGV[4..] are ids.
if ARGV[3] ~= '' and ARGV[3] ~= incarnation() then return {} end
return page(ARGV, 4)
