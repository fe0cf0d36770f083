"""A web console for the people who answer "was I charged twice?".

It is a client of AdminService with no token of its own, so the server decides what each person
may see and do. A request passes through `guard` (Host, security headers and the log) and `visit`
(session, CSRF and who is asking) to one of `pages`. `story` puts records into words, and `server`
starts and stops it all.
"""
