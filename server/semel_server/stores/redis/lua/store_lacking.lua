-- ARGV[2..] are pairs of a writer and a sequence. Returns the positions, from 1, of those not held.
local lacking = {}
for i = 2, #ARGV, 2 do
  if not holds(ARGV[i], ARGV[i + 1]) then lacking[#lacking + 1] = i / 2 end
end
return lacking
